"""Serves moto's S3 alone: `moto_s3.py PORT [CERTIFICATE KEY]`.

moto's own server spends a third of each request on finding out which service it is for. It also
checks a write's condition and then writes with no lock between, so two racing writers can both win.
"""

import logging
import sys
import threading
from io import BytesIO
from wsgiref.types import WSGIApplication

from moto.server import create_backend_app
from werkzeug import Request, Response, run_simple


def one_at_a_time(application: WSGIApplication) -> WSGIApplication:
    turn = threading.Lock()

    @Request.application
    def answer(request: Request) -> Response:
        # The body is read first, so that a stalled upload holds up nobody.
        environ = {**request.environ, "wsgi.input": BytesIO(request.get_data())}
        with turn:
            return Response.from_app(application, environ, buffered=True)

    return answer


if __name__ == "__main__":
    port, *tls = sys.argv[1:]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple(
        "127.0.0.1",
        int(port),
        one_at_a_time(create_backend_app("s3")),
        threaded=True,
        ssl_context=(tls[0], tls[1]) if tls else None,
    )
