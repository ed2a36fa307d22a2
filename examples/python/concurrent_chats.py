"""Answers several questions at once with asyncio; they share the model's steps. Usage: concurrent_chats.py [MODEL]"""

import asyncio
import sys

from tessera import LLM


async def ask(llm: LLM, country: str) -> None:
    question = [{"role": "user", "content": f"What is the capital of {country}?"}]
    [result] = await llm.chat_async(question, temperature=0, max_tokens=12)
    print(f"{country}: {result.text}")


async def main(llm: LLM) -> None:
    await asyncio.gather(*(ask(llm, country) for country in ("Italy", "Japan", "Peru")))


with LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    asyncio.run(main(llm))
