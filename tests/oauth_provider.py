"""django-oauth-toolkit on loopback, with PKCE and rotating refresh tokens. It prints its port, then serves.

oauth_provider.py FOLDER REDIRECT_URI
"""

import sys
from wsgiref.simple_server import WSGIRequestHandler, make_server

import django
from django.conf import settings

settings.configure(
    SECRET_KEY="only for tests",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "oauth2_provider"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{sys.argv[1]}/provider.sqlite"}},
    MIDDLEWARE=[f"{__name__}.as_ann"],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    OAUTH2_PROVIDER={"PKCE_REQUIRED": True, "ROTATE_REFRESH_TOKEN": True, "REFRESH_TOKEN_REUSE_PROTECTION": True},
)
django.setup()

from django.contrib.auth.models import User  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.http import JsonResponse  # noqa: E402
from django.urls import include, path  # noqa: E402
from django.utils import timezone  # noqa: E402
from oauth2_provider.models import AccessToken, Application, RefreshToken  # noqa: E402
from oauth2_provider.oauth2_backends import get_oauthlib_core  # noqa: E402


def as_ann(respond):
    def signed_in(request):
        request.user = User.objects.get()
        return respond(request)

    return signed_in


def items(request):
    is_valid, _ = get_oauthlib_core().verify_request(request, scopes=["read"])
    return JsonResponse([{"id": 1}] if is_valid else {}, safe=False, status=200 if is_valid else 401)


def expire(request):
    AccessToken.objects.update(expires=timezone.now())
    return JsonResponse({"refresh_tokens": RefreshToken.objects.count()})


urlpatterns = [path("o/", include("oauth2_provider.urls")), path("items", items), path("expire", expire)]


class Quiet(WSGIRequestHandler):
    def log_message(self, *_):
        pass


call_command("migrate", verbosity=0)
ann = User.objects.create(username="ann")
for grant in ("authorization-code", "client-credentials"):
    Application.objects.create(
        user=ann,
        client_id=grant,
        client_secret="app s3cret",
        client_type="confidential",
        authorization_grant_type=grant,
        redirect_uris=sys.argv[2],
        skip_authorization=True,
    )
server = make_server("127.0.0.1", 0, get_wsgi_application(), handler_class=Quiet)
print(server.server_port, flush=True)
server.serve_forever()
