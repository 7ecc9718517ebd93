"""What the embedding, classification and pooling routes share: their inputs, and their run."""

from base64 import b64encode
from collections.abc import Callable
from typing import Any, Literal, cast

import numpy as np
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....configs.api import Count, Many
from .....workers.common.executors import TEXT_EXECUTOR
from .....workers.common.protocol.encoding import ChatInput, EmbedRequest, Encoded, PoolingTask
from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.conversation import TextPart
from ....frontend.encoders import Encoder
from ....frontend.options.validation import Strict
from ...context import context_of
from ...server.body import off_loop_if_large
from .bodies import EncoderBody, dispatch, with_usage

_INLINE_NUMBERS = 2**15  # a reply with more is built off the event loop


class TextMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str | Many[TextPart]

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": self.role, "content": text}


class InputsBody(EncoderBody):
    """The fields of a route that takes texts, token ids or a conversation."""

    input: str | Many[int] | Many[str] | Many[Many[int]] | None = None
    messages: Many[TextMessage] | None = Field(
        None, description="One conversation, in place of `input`, for a model with a chat template."
    )
    add_generation_prompt: bool = Field(False, description="This applies to `messages`.")
    add_special_tokens: bool | None = Field(
        None, description="The default is true for `input`, and false for `messages`."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        None, description="Which end `truncate_prompt_tokens` cuts. The default is the right."
    )
    use_activation: bool | None = Field(
        None, description="If false, a classifier gives logits and vectors are not normalized."
    )

    def request(self, task: PoolingTask) -> EmbedRequest:
        """Return the request for the worker."""
        given = self.input
        if (given is None) == (self.messages is None):
            raise InvalidRequest("Give either input or messages.", "input")
        single = isinstance(given, str) or (given and isinstance(given[0], int))
        chat = None
        if self.messages is not None:
            chat = ChatInput([each.plain() for each in self.messages], self.add_generation_prompt)
        add_special_tokens = self.add_special_tokens
        return EmbedRequest(
            cast(list[str] | list[list[int]], [given] if single else given or []),
            self.truncate_prompt_tokens,
            task=task,
            use_activation=self.use_activation,
            add_special_tokens=chat is None if add_special_tokens is None else add_special_tokens,
            truncation_side=self.truncation_side,
            chat=chat,
            **self._vector_options(),
        )

    def _vector_options(self) -> dict[str, Any]:
        return {}


class VectorsBody(InputsBody):
    """The fields of a route that can return embeddings."""

    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = Field("float32", description="This is for base64.")
    endianness: Literal["native", "little", "big"] = Field(
        "native", description="This is for base64."
    )
    dimensions: Count | None = Field(None, description="Keep this many leading dimensions.")
    prompt_name: str | None = Field(
        None, description="Which of the model's prompts goes first, such as `query` or `document`."
    )

    def written(self, numbers: np.ndarray) -> str | np.ndarray:
        """Return one input's numbers in the requested `encoding_format`."""
        if self.encoding_format == "base64":
            dtype = np.dtype(self.embed_dtype).newbyteorder(self.endianness)
            return b64encode(numbers.astype(dtype).tobytes()).decode()
        # The shortest decimals of a float32 would parse to other numbers than base64 gives.
        return numbers.astype(np.float64)

    def _vector_options(self) -> dict[str, Any]:
        return {"dimensions": self.dimensions, "prompt_name": self.prompt_name}


async def answer(
    http: HttpRequest,
    model: Encoder,
    body: InputsBody,
    task: PoolingTask,
    content: Callable[[Encoded], dict[str, Any]],
) -> Response:
    """Run the body's inputs, and respond with the `content` of the result."""
    request = await off_loop_if_large(http, lambda: body.request(task))
    encoded = await dispatch(http, model, model.pool(request, context_of(http).settings.limits))

    def respond() -> Response:
        return with_usage(content(encoded), model, encoded)

    if encoded.rows.size <= _INLINE_NUMBERS:
        return respond()
    return await TEXT_EXECUTOR.run(http.state.tenant.id, respond)
