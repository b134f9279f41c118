"""Chains, tools and a retriever around a fake model, traced by the instrumentation that the argument names."""

import asyncio
import contextlib
import sys

from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel, FakeListLLM
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from opentelemetry import trace

if sys.argv[1] == "openinference":
    from openinference.instrumentation.langchain import LangChainInstrumentor as Instrumentor
else:
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor as Instrumentor

Instrumentor().instrument()


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(f"all about {query}")]


@tool
def divide(top: int, bottom: int) -> float:
    """Divide two numbers."""
    return top / bottom


prompt = ChatPromptTemplate.from_messages([("system", "Be brief."), ("human", "{question}")])
chain = prompt | FakeListChatModel(responses=["yes"]) | StrOutputParser()

with trace.get_tracer("app").start_as_current_span("request"):
    assert chain.invoke({"question": "Is it é?"}) == "yes"
    assert "".join(chain.stream({"question": "In pieces?"})) == "yes"
    assert Shelf().invoke("tides")
assert asyncio.run(chain.ainvoke({"question": "Later?"})) == "yes"
assert FakeListLLM(responses=["plain"]).invoke("Say it.") == "plain"
assert divide.invoke({"top": 6, "bottom": 3}) == 2
with contextlib.suppress(ZeroDivisionError):
    (RunnableLambda(dict) | divide).invoke({"top": 1, "bottom": 0})
