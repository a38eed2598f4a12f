"""The questions that the demo drafter is trained on. None is from a set that we report on."""

import ast
import random
import re
import warnings
from pathlib import Path

from bench.public import read_rows

_TOPICS = (
    "tides; bees; the printing press; compound interest; a first marathon; moving abroad; sourdough; "
    "antibiotics; the Silk Road; wind power; online privacy; a school play; rainforests; minimum wage; the "
    "immune system; telescopes; a noisy neighbour; impressionism; negotiating a salary; earthquakes; the "
    "Cold War; neural networks; board games; city cycling; a weekend in Lisbon; coral reefs; trade unions; "
    "stoicism; night shifts; bridges; gene editing; a small bakery; the Renaissance; encryption; old age; "
    "team sports; free speech; batteries; a missed train; film music; housing prices; deserts; gravity; "
    "customer complaints; libraries; space stations; supply chains; exams; the water cycle; advertising; a "
    "new smartphone; elections; tea; statistics; camping; the Industrial Revolution; friendship at work; "
    "chemical reactions; fairy tales; public health; photography; a budget; evolution; social media"
).split("; ")
_ROLES = (
    "a doctor; a ship's captain; a patient tutor; a detective; a chef; a startup founder; a historian; "
    "a sports commentator; a robot; a travel guide; a lawyer; an old oak; a film critic; an engineer"
).split("; ")
_NAMES = "Ana; Ben; Chloe; Dev; Emma; Farid; Grace; Hugo; Ines; Jon; Kim; Leo".split("; ")
_TASKS = (
    "Write a lively article about {topic}, with a title and three sections.",
    "Draft a polite email to {name} asking for advice on {topic}. Keep it short.",
    "Write the opening of a story in which {name} learns something about {topic}.",
    "Write a poem about {topic} and {other}.",
    "Suggest five headlines for a piece on {topic}, and say which is best.",
    "Imagine that you are {role}. How would you talk to {name} about {topic}?",
    "From now on you are {role}. Stay in character. What do you think of {topic}?",
    "Explain {topic} step by step, and give an example from everyday life.",
    "What are the main causes and effects of {topic}? Discuss each briefly.",
    "How does {topic} relate to {other}? Describe the similarities and the differences.",
    "Which three principles matter most in {topic}, and why?",
    "Design a plan of {a} steps for a project on {topic}. What could go wrong?",
    "Give arguments for and against this claim: {topic} matters more than {other}.",
    "Describe {topic} in vivid detail for a child of {a}.",
    "{name} is older than {friend}, and {friend} has {a} sisters. Each sister has one brother. "
    "How many brothers does {friend} have? Explain your reasoning.",
    "{name} stands {a} places ahead of {friend} in a line of {b} people. Where could each be, and why?",
    "Solve {a}x + {b} = {c} for x, and check the answer.",
    "A rectangle is {a} by {b}. Find its area and the length of its diagonal.",
    "A bag holds {a} red and {b} blue balls. What is the probability of drawing two red ones?",
    "Given f(x) = {a}x^2 - {b}x + {c}, find f(2) and the derivative of f.",
    'Return the names, numbers and subjects in this note as JSON:\n"{name} spent {b} days on {topic}, '
    'while {friend} wrote {c} pages about {other} and was paid ${a} a page."',
    "Rate each review from 1 to 5 and give a reason:\n1. {name} loved the book on {topic}.\n"
    "2. The talk about {other} was far too long.\n3. {friend} found it useful, but expensive.",
    "Write a small web page about {topic} in HTML, with a button that shows a fact.",
    "Write a Python class that keeps records about {topic}, with methods to add and search.",
)
_STUBS = (
    "Complete this Python function:\n```python\n{}```",
    "Fill in the body of this function:\n```python\n{}```",
    "Implement the following:\n```python\n{}```",
)


def _chat(draw: random.Random) -> str:
    (topic, other), (name, friend) = draw.sample(_TOPICS, 2), draw.sample(_NAMES, 2)
    numbers = {"a": draw.randint(3, 9), "b": draw.randint(10, 40), "c": draw.randint(41, 200)}
    words = {"topic": topic, "other": other, "name": name, "friend": friend, "role": draw.choice(_ROLES)}
    return draw.choice(_TASKS).format(**words, **numbers)


def _code(task: dict, draw: random.Random) -> str:
    """An MBPP task: as it is worded, in another language, or as a function with only its docstring."""
    kind = draw.random()
    if kind < 0.1:
        language = draw.choice(["C++", "Java", "JavaScript"])
        return re.sub("(python )?function", f"{language} function", task["text"], count=1)
    if kind < 0.2:
        return task["text"]
    with warnings.catch_warnings(action="ignore"):  # of MBPP's own invalid escapes
        functions = [node for node in ast.parse(task["code"]).body if isinstance(node, ast.FunctionDef)]
    if not functions:
        return task["text"]
    summary = re.sub("^Write a (python )?function (to|that|which) ", "", task["text"]).capitalize()
    tests = [test.removeprefix("assert ").partition("==") for test in task["test_list"][: draw.randint(1, 2)]]
    examples = "".join(f"    >>> {call.strip()}\n    {result.strip()}\n" for call, _, result in tests)
    imports = "from typing import List\n\n\n" if "list" in summary else "\n"
    head = f"def {functions[-1].name}({ast.unparse(functions[-1].args)}):"
    return draw.choice(_STUBS).format(f'{imports}{head}\n    """ {summary}\n{examples}    """\n')


def training_questions(folder: Path, count: int, seed: int = 0) -> list[str]:
    """`count` each of GSM8K's training questions, MBPP tasks and templated chat."""
    draw = random.Random(seed)
    maths = [row["question"] for row in draw.sample(read_rows(folder / "gsm8k/train.jsonl"), count)]
    tasks = read_rows(folder / "mbpp/mbpp.jsonl")
    draw.shuffle(tasks)
    code = [_code(tasks[index % len(tasks)], draw) for index in range(count)]
    return list(dict.fromkeys(maths + code + [_chat(draw) for _ in range(count)]))
