from flask import Flask, redirect, render_template, request, session, url_for
from flask_sock import Sock

app = Flask(__name__, template_folder=".")
app.secret_key = "for a test"


@app.get("/")
def home():
    return render_template(
        "page.html",
        name=session.get("name"),
        stylesheet=url_for("static", filename="style.css", _external=True),
        action=url_for("send"),
        socket=url_for("echo"),
    )


@app.post("/send")
def send():
    session["name"] = request.form["name"]
    return redirect(url_for("home", _external=True) + "?sent")


@Sock(app).route("/echo")
def echo(socket):
    while True:
        socket.send(f"echo: {socket.receive()}")
