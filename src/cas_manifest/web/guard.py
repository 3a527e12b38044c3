"""Who may see the pages, and what a browser may do with them."""

import re
from hmac import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cas_manifest.web import pages

# Any port will do, since `ssh -L` may forward another. Any other name may be a rebound DNS name.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::([0-9]{1,5}))?", re.IGNORECASE)
# Plotly adds an empty <style> element, and fills it through the CSS object model.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; "
    "img-src 'self' data: blob:; connect-src 'self'; frame-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'self'"
)
# A response keeps any of these that it sets itself.
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # A page on another port of this machine is of the same site, so its requests get the cookie.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_FOR_A_YEAR = "private, max-age=31536000, immutable"


class Guard:
    """Middleware that admits only reads, addressed to loopback, by those who have the token."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        is_static = scope["path"].startswith("/static/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                # `pages.static` puts a file's version in its address.
                lasts = is_static and message["status"] == 200 and "v" in request.query_params
                caching = {"Cache-Control": _FOR_A_YEAR if lasts else "no-store"}
                for name, value in (_HEADERS | caching).items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._intercept(request, is_static) or self._app
        await answer(scope, receive, send_with_headers)

    def _intercept(self, request: Request, is_static: bool) -> Response | None:
        """Return a refusal or the redirect that signs in, or None to let the request through."""
        host = _LOOPBACK.fullmatch(request.headers.get("host", ""))
        if not host:
            return PlainTextResponse("casm ui answers only at 127.0.0.1 or localhost.", 421)
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("casm ui only reads.", 405, {"Allow": "GET, HEAD"})
        if is_static:  # These hold nothing of the store, and the page below needs them.
            return None
        # Cookies ignore ports, so two servers would otherwise overwrite each other's.
        cookie = f"casm-ui-{host[1] or 80}"
        offered = request.query_params.get("token")
        has_cookie = self._is_token(request.cookies.get(cookie))
        if offered is not None and (has_cookie or self._is_token(offered)):
            response = RedirectResponse(pages.address_with(request, token=None), 303)
            # With "strict", a link on another site would lead to the refusal below.
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax")
            return response
        return None if has_cookie else pages.locked_page()

    def _is_token(self, text: str | None) -> bool:
        return compare_digest((text or "").encode(errors="replace"), self._token.encode())
