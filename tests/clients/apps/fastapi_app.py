from typing import Annotated

from fastapi import FastAPI, Form, Request, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from fastapi.templating import Jinja2Templates

app = FastAPI()
app.add_middleware(GZipMiddleware, minimum_size=1)
app.mount("/static", StaticFiles(directory="static"), name="static")


@app.get("/")
def home(request: Request):
    values = {
        "name": request.cookies.get("name"),
        "stylesheet": request.url_for("static", path="style.css"),
        "action": request.url_for("send"),
        "socket": request.url_for("echo"),
    }
    return Jinja2Templates(".").TemplateResponse(request, "page.html", values)


@app.post("/send")
def send(request: Request, name: Annotated[str, Form()]):
    response = RedirectResponse(f"{request.url_for('home')}?sent", 303)
    response.set_cookie("name", name, domain="localhost")
    return response


@app.get("/settings")
def settings(request: Request):
    return {"hook": f"{request.base_url}hook"}


@app.put("/settings")
def save_settings(settings: dict):
    return settings["hook"].split("/")[2]


@app.websocket("/echo")
async def echo(socket: WebSocket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(f"echo: {text}")
