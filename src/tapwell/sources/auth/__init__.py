"""Signing in. A kind keeps its settings beside its behaviour, and `signer.py` shares one token among requests."""

from typing import Annotated

from pydantic import Field

from tapwell.sources.auth.fixed import ApiKey, Basic, Bearer
from tapwell.sources.auth.login import Login
from tapwell.sources.auth.oauth2 import OAuth2

Auth = Annotated[Bearer | Basic | ApiKey | OAuth2 | Login, Field(discriminator="type")]
