"""The kinds of fixed credential. Each says which value goes where in a request."""

from base64 import b64encode
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from tapwell.core.places import RequestPlace
from tapwell.core.secrets import Mask, Secret
from tapwell.core.settings import InRequest, Settings, Text

AUTHORIZATION = RequestPlace.parse("header.Authorization")

# Given the name of one of the settings, returns its value with the templates filled in.
Fill = Callable[[str], str]
Credential = tuple[RequestPlace, Secret]


class Bearer(Settings):
    """Sends `Authorization: Bearer TOKEN`."""

    type: Literal["bearer"]
    token: Text = Field(description="The token.")

    def credential(self, fill: Fill, mask: Mask) -> Credential:
        return AUTHORIZATION, Secret(f"Bearer {mask.add(fill('token')).reveal()}")


class Basic(Settings):
    """Sends a user name and a password, by RFC 7617."""

    type: Literal["basic"]
    username: Text = Field(description="The user name.")
    password: Text = Field("", description="The password. Some APIs take their key as the user name, and none.")

    def credential(self, fill: Fill, mask: Mask) -> Credential:
        username, password = fill("username"), fill("password")
        mask.add(password or username)
        pair = mask.add(f"{username}:{password}").reveal()
        return AUTHORIZATION, Secret(f"Basic {b64encode(pair.encode()).decode()}")


class ApiKey(Settings):
    """Sends a key in a header, the query or the body."""

    type: Literal["api_key"]
    param: InRequest = Field(description="Where the key goes, as in `header.X-Api-Key` or `api_key`.")
    value: Text = Field(description="The key.")

    def credential(self, fill: Fill, mask: Mask) -> Credential:
        return self.param, mask.add(fill("value"))


Auth = Annotated[Bearer | Basic | ApiKey, Field(discriminator="type")]
