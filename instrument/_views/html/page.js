// What the other scripts share. Text from the recording enters the page only as text nodes, through `make`.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const [KILLED, OPEN] = [1, 2];
const emit = (name, detail) => document.dispatchEvent(new CustomEvent(name, { detail }));
const on = (name, handle) => document.addEventListener(name, (event) => handle(event.detail));

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

// These write figures as _units.py does, so that one quantity reads the same everywhere.
const threeDigits = (value) => value.toFixed(value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2);
const percent = (fraction) => `${(100 * fraction).toFixed(0)}%`;

function duration(seconds) {
  if (seconds < 0) return `−${duration(-seconds)}`;
  const inSixties = (count, large, small) => `${Math.floor(count / 60)}${large} ${`${count % 60}`.padStart(2, "0")}${small}`;
  if (seconds >= 3599.5) return inSixties(Math.round(seconds / 60), "h", "m");
  if (seconds >= 99.95) return inSixties(Math.round(seconds), "m", "s");
  const [scale, unit] = [[1, "s"], [1e3, "ms"], [1e6, "µs"]].find(([scale]) => seconds * scale >= 0.9995) ?? [];
  if (unit) return `${threeDigits(seconds * scale)} ${unit}`;
  return seconds >= 5e-10 ? `${(seconds * 1e9).toFixed(0)} ns` : "0 s";
}

function size(bytes) {
  if (bytes < 0) return `-${size(-bytes)}`;
  if (bytes < 1000) return `${bytes.toFixed(0)} B`;
  const units = ["KiB", "MiB", "GiB", "TiB", "PiB"];
  const unit = units.find((_, at) => bytes / 1024 ** (at + 1) < 999.5) ?? units.at(-1);
  return `${threeDigits(bytes / 1024 ** (units.indexOf(unit) + 1))} ${unit}`;
}

// The middle goes, because names often differ only at their end.
function clip(text, longest) {
  if (text.length <= longest) return text;
  const [letters, tail] = [[...text], longest < 12 ? 0 : Math.floor((longest - 1) / 2)];
  return `${letters.slice(0, longest - 1 - tail).join("")}…${letters.slice(letters.length - tail).join("")}`;
}

function namesOf(path) {
  const names = [];
  for (let at = path; at; at = data.paths[at][0]) names.unshift(data.names[data.paths[at][1]]);
  return names.length ? names : ["…"];
}

// A bar or a listed call, from the numbers that chart.py gives it.
function spanOf([start, length, path, detail, color, spans, errors, fate], track) {
  const name = data.names[data.paths[path][1]];
  return { start: start / 1e9, end: (start + length) / 1e9, path, name, detail, color, spans, errors, fate, track };
}

function goTo(section, focused = section) {
  section.scrollIntoView({ block: "start" });
  focused.focus({ preventScroll: true });
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest?.("button");
  if (!button) return;
  const { call, path, to } = button.dataset;
  if (call) emit("call", +call);
  if (path) emit("path", +path);
  if (to) goTo(byId(to) ?? byId("paths"));
  if (button.matches(".copy")) {
    // navigator.clipboard is not allowed in a notebook's frame.
    getSelection().selectAllChildren(button.parentElement.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
});
