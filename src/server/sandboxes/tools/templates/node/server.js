import { createServer } from "node:http";

createServer((request, response) => {
  response.setHeader("content-type", "text/html; charset=utf-8");
  response.end("<title>App</title><h1>Hello from Node</h1>");
}).listen(3000, () => console.log("Listening on http://localhost:3000"));
