"""An answer that is held to a pydantic model. Needs `make serve`."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: Literal[1, 2, 3, 4, 5]


client = OpenAI(base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key="none")
reply = client.responses.parse(
    model=client.models.list().data[0].id,
    input="Give the sentiment and the stars of this review, as JSON: I loved it!",
    text_format=Review,
    temperature=0,
)
print(repr(reply.output_parsed))
