// Unpacks Plotly and starts the graphs. In a notebook one frame holds it, and lends it to the others.
(() => {
  const packed = document.getElementById("library").textContent;
  const run = (code) => document.body.append(Object.assign(document.createElement("script"), { textContent: code }));
  const waiting = document.getElementById("waiting");
  document.querySelector("#timeline header").after(waiting);
  const { digest } = document.getElementById("library").dataset;
  let started = false;

  async function start(text) {
    if (started) return;
    const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
    started = true;
    const code = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
    run(code);
    waiting.remove();
    run(document.getElementById("graphs").textContent);
  }

  function ask(frame) {
    frame.postMessage({ wanted: digest }, "*");
    for (let at = 0; at < frame.length; at++) ask(frame[at]);
  }

  addEventListener("message", ({ data, source }) => {
    if (packed && data?.wanted === digest) source.postMessage({ digest, packed }, "*");
    else if (data?.digest === digest) start(data.packed);
  });
  if (packed) return start(packed);
  // The frame that holds it may load later than this one.
  const timer = setInterval(() => (started ? clearInterval(timer) : ask(top)), 500);
  setTimeout(() => (waiting.hidden = started), 2000);
})();
