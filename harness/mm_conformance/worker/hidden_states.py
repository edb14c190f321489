"""Writes the hidden states that an engine in any framework hands over, as a trace of its layers."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mm_conformance.protocol.engine import Answer, Refusal
from mm_conformance.protocol.modules import INDEX
from mm_conformance.protocol.query import Query


def trace_hidden_states(engine: Any, query: Query, folder: Path) -> Answer:
    """Have the engine answer the query, and write its `hidden_states` for that answer to `folder`.

    Raise `Refusal` if the arrays do not fit the prompt and the answer, or cannot be written.
    """
    answer: Answer = engine.generate([query])[0]
    # No step computes on the answer's last token.
    tokens, shapes = list(answer.tokens[:-1]), list[tuple[int, ...]]()
    positions = None if answer.prompt_ids is None else len(answer.prompt_ids) + len(tokens)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, given in enumerate(engine.hidden_states(query, tokens)):
            state = np.asarray(given, np.float32)
            if state.ndim != 2 or positions not in (None, len(state)):
                raise Refusal(
                    f"`hidden_states` gave an array of the shape {state.shape}, and not "
                    f"({positions or 'positions'}, width)"
                )
            state.tofile(folder / str(number))
            shapes.append(state.shape)
        if len(shapes) < 2:
            raise Refusal(
                "`hidden_states` must give the first layer's input and each layer's output"
            )

        def stream(number: int) -> dict[str, Any]:
            return {"file": str(number), "calls": [["float32", shapes[number]]]}

        layers = {
            f"layers.{number}": {"in.0": stream(number), "out.0": stream(number + 1)}
            for number in range(len(shapes) - 1)
        }
        (folder / INDEX).write_text(json.dumps([list(layers), layers]), "utf-8")
    except OSError as error:
        raise Refusal(f"its tensors cannot be written: {error.strerror}") from error
    return answer
