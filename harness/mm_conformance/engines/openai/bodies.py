"""Builds the body of an HTTP request from a query. Media is encoded without loss."""

import base64
import io
import struct
import uuid
from typing import Any

from PIL import Image

from mm_conformance.families.prompting import Prompter, video_metadata
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.query import Media, Message, Query

_WAV_FLOAT = 3
_PLAIN_GREEDY = {
    "temperature": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    # vLLM and SGLang would take this from the model's generation config.
    "repetition_penalty": 1,
}


def chat_body(query: Query, prompter: Prompter, top_k: int) -> dict[str, Any]:
    """Return the JSON body of a greedy chat completion request, with `top_k` logprobs a step.

    A `top_k` of 0 asks for no logprobs. The caller must add `model`, and remove the fields whose
    value is None. Raise `Refusal` for a query that a chat endpoint cannot express.
    """
    if query.template is not None or query.answer_start:
        raise Refusal("a chat endpoint, which media needs, takes no `prompt_template`")
    if query.placeholder is not None and query.media:
        raise Refusal("a chat endpoint writes its own placeholders, and takes no `placeholder`")
    body = {
        "messages": [_message(message, query) for message in query.messages],
        "logprobs": bool(top_k),
        "top_logprobs": top_k or None,
        **_common_fields(query, prompter, prompter.text(query)),
        "mm_processor_kwargs": prompter.options(query) or None,
        "chat_template_kwargs": query.chat_template_kwargs or None,
        "tools": list(query.tools) or None,
        "add_generation_prompt": None if query.add_generation_prompt else False,
        "continue_final_message": query.continue_final_message or None,
    }
    if clips := query.media_of("video"):
        if any(video_metadata(clip) != video_metadata(clips[0]) for clip in clips):
            raise Refusal("a server takes one frame rate and length for all videos of a request")
        body["media_io_kwargs"] = {"video": {**video_metadata(clips[0]), "num_frames": -1}}
    return body


def raw_body(query: Query, prompter: Prompter, top_k: int) -> dict[str, Any]:
    """Return the JSON body of a greedy completion of the query's raw prompt, which has no media.

    The caller must add `model`, and remove the fields whose value is None.
    """
    text = prompter.text(query)
    return {"prompt": text, "logprobs": top_k or None} | _common_fields(query, prompter, text)


def _common_fields(query: Query, prompter: Prompter, text: str) -> dict[str, Any]:
    return {
        "max_tokens": query.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        **_PLAIN_GREEDY,
        # Extensions, which servers that lack them ignore.
        "ignore_eos": query.ignore_eos,
        "add_special_tokens": prompter.adds_special_tokens(text),
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def transcription_fields(query: Query, token_limit: int) -> dict[str, Any]:
    if query.template is not None or query.answer_start or query.ignore_eos:
        raise Refusal("a transcription endpoint takes no `prompt_template` and no `ignore_eos`")
    if query.sampling:
        raise Refusal("a transcription endpoint tells no token ids, so `sampling` cannot be judged")
    if len(query.media) != 1:
        raise Refusal("a transcription endpoint takes exactly one audio clip a request")
    return {"max_completion_tokens": token_limit, **_PLAIN_GREEDY}


def form(fields: dict[str, Any], sound: Media) -> tuple[bytes, str]:
    """Return the multipart form body that uploads `sound` with `fields`, and its content type."""
    boundary = uuid.uuid4().hex
    content, kind = _audio_file(sound)
    parts = {f'name="{name}"': str(value).encode() for name, value in fields.items()}
    parts[f'name="file"; filename="sound.{kind}"'] = content
    body = b"".join(
        f"--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + data + b"\r\n"
        for head, data in parts.items()
    )
    return body + f"--{boundary}--\r\n".encode(), f"multipart/form-data; boundary={boundary}"


def _message(message: Message, query: Query) -> dict[str, Any]:
    if all(isinstance(part, str) for part in message.parts):
        return {
            "role": message.role,
            "content": "".join(map(str, message.parts)),
            **message.details,
        }
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else _part(query.media[part])
        for part in message.parts
    ]
    return {"role": message.role, "content": content, **message.details}


def _part(item: Media) -> dict[str, Any]:
    if item.modality == "audio":
        content, kind = _audio_file(item)
        return {"type": "input_audio", "input_audio": {"data": _base64(content), "format": kind}}
    if item.modality == "video":
        # This is vLLM's format for a list of frames. Given a video file, a server would sample
        # different frames from the reference's.
        frames = ",".join(_base64(_png(frame)) for frame in item.data)
        return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    content, kind = (item.file, item.mime_type) if item.file else (_png(item.data), "image/png")
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{_base64(content)}"}}


def _audio_file(item: Media) -> tuple[bytes, str]:
    """Return a sound as the bytes of a file, and the name of the file's format, such as `wav`.

    That is the item's own `file` if it has one, and otherwise its samples as a float32 WAV file.
    """
    if item.file:
        kind = item.mime_type.rpartition("/")[2].removeprefix("x-")
        return item.file, "mp3" if kind == "mpeg" else kind
    channels, rate = len(item.data), int(item.rate)
    samples = item.data.T.astype("<f4").tobytes()
    layout = struct.pack(
        "<HHIIHH", _WAV_FLOAT, channels, rate, rate * channels * 4, channels * 4, 32
    )
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", layout) + _chunk(b"data", samples)), "wav"


def _chunk(name: bytes, content: bytes) -> bytes:
    return name + struct.pack("<I", len(content)) + content


def _png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
