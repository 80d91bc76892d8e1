from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(b"<title>App</title><h1>Hello from Python</h1>")


with ThreadingHTTPServer(("127.0.0.1", 8000), Handler) as server:
    print("Listening on http://localhost:8000")
    server.serve_forever()
