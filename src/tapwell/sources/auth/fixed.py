"""Credentials that never change."""

from base64 import b64encode
from typing import Literal

from pydantic import Field

from tapwell.core.secrets import Mask
from tapwell.core.settings import InRequest, Settings, Text
from tapwell.core.templates import to_text
from tapwell.sources.auth.grant import Fill, Fixed, Grant, Placement


def basic_pair(username: str, password: str, mask: Mask) -> str:
    mask.add_credential(password or username)
    return b64encode(mask.add(f"{username}:{password}").reveal().encode()).decode()


class Bearer(Settings):
    """Sends `Authorization: Bearer TOKEN`, unless the request says where `$token` goes."""

    type: Literal["bearer"]
    token: Text = Field(description="The token.")

    def sign_in(self, fill: Fill, mask: Mask) -> Fixed:
        return Fixed(Grant(to_text(fill("token"))), Placement())


class Basic(Settings):
    """Sends a user name and a password, by RFC 7617."""

    type: Literal["basic"]
    username: Text = Field(description="The user name.")
    password: Text = Field("", description="The password. Some APIs take their key as the user name, and none.")

    def sign_in(self, fill: Fill, mask: Mask) -> Fixed:
        pair = basic_pair(to_text(fill("username")), to_text(fill("password")), mask)
        return Fixed(Grant(pair), Placement(prefix="Basic "))


class ApiKey(Settings):
    """Sends a key in a header, the query or the body."""

    type: Literal["api_key"]
    param: InRequest = Field(description="Where the key goes, as in `header.X-Api-Key` or `api_key`.")
    value: Text = Field(description="The key.")

    def sign_in(self, fill: Fill, mask: Mask) -> Fixed:
        return Fixed(Grant(to_text(fill("value"))), Placement(self.param, prefix=""))
