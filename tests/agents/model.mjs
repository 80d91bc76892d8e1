// A scripted model on loopback, which speaks the three vendors' streaming APIs and records what it is sent.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

const list = (content) => (typeof content === "string" ? [{ text: content }] : (content ?? []));
const textOf = (parts) => parts.map((part) => part.text ?? "").join("\n");

// `results` finds the tool results in a request. `events` answers with a step, or without one, ends the turn.
const anthropic = {
  route: /\/v1\/messages(\?|$)/,
  results: (body) =>
    body.messages
      .flatMap((message) => list(message.content))
      .filter((block) => block.type === "tool_result")
      .map((block) => list(block.content))
      .map((parts) => ({ text: textOf(parts), images: parts.flatMap((part) => part.source?.data ?? []) })),
  events(step, id) {
    const usage = { input_tokens: 1, output_tokens: 1 };
    const [content_block, delta] = step
      ? [
          { type: "tool_use", id, name: `mcp__sandbox__${step.tool}`, input: {} },
          { type: "input_json_delta", partial_json: JSON.stringify(step.args) },
        ]
      : [
          { type: "text", text: "" },
          { type: "text_delta", text: "Finished." },
        ];
    return [
      { type: "message_start", message: { id: `m${id}`, type: "message", role: "assistant", model: "m", content: [], usage } },
      { type: "content_block_start", index: 0, content_block },
      { type: "content_block_delta", index: 0, delta },
      { type: "content_block_stop", index: 0 },
      { type: "message_delta", delta: { stop_reason: step ? "tool_use" : "end_turn" }, usage },
      { type: "message_stop" },
    ];
  },
};

const openai = {
  route: /\/v1\/responses$/,
  results: (body) =>
    body.input
      .filter((item) => item.type?.endsWith("_call_output"))
      .map((item) => list(item.output))
      .map((parts) => ({ text: textOf(parts), images: parts.flatMap((part) => part.image_url?.split(",")[1] ?? []) })),
  events(step, call_id) {
    let item = { type: "message", role: "assistant", content: [{ type: "output_text", text: "Finished." }] };
    if (step?.javascript) {
      item = { type: "custom_tool_call", call_id, name: "exec", input: step.javascript };
    } else if (step) {
      item = { type: "function_call", call_id, namespace: "mcp__sandbox", name: step.tool, arguments: JSON.stringify(step.args) };
    }
    return [
      { type: "response.created", response: { id: `r${call_id}` } },
      { type: "response.output_item.done", item },
      { type: "response.completed", response: { id: `r${call_id}` } },
    ];
  },
};

const google = {
  route: /:streamGenerateContent/,
  results: (body) =>
    body.contents
      .filter(({ parts }) => parts.some((part) => part.functionResponse))
      .map(({ parts }) => parts.flatMap((part) => [part, ...(part.functionResponse?.parts ?? [])]))
      .map((parts) => ({
        text: parts.flatMap((part) => Object.values(part.functionResponse?.response ?? {})).join("\n"),
        images: parts.flatMap((part) => part.inlineData?.data ?? []),
      })),
  events(step) {
    // Gemini CLI adds this argument to every tool, and its prompt tells the model to set it.
    const args = { ...step?.args, wait_for_previous: true };
    const part = step ? { functionCall: { name: `mcp_sandbox_${step.tool}`, args } } : { text: "Finished." };
    return [{ candidates: [{ content: { role: "model", parts: [part] }, finishReason: "STOP" }] }];
  },
};

/**
 * Set `steps` to the calls to make, each `{tool, args}` or, for Codex, `{javascript}`.
 * `requests` has every request that offered tools, and `results` the tool results of the latest.
 */
export async function startModel() {
  const model = { steps: [], requests: [], results: [] };
  const server = createServer(async (request, response) => {
    const api = [anthropic, openai, google].find(({ route }) => route.test(request.url));
    if (!api) return response.writeHead(404).end();
    const body = await json(request);
    let step;
    // Claude Code and Gemini CLI also ask for such things as a title, and offer no tools then.
    if (body.tools?.length > 0 || body.input) {
      model.requests.push(body);
      model.results = api.results(body);
      step = model.steps[model.results.length];
    }
    response.writeHead(200, { "content-type": "text/event-stream" });
    for (const event of api.events(step, `call_${model.requests.length}`)) {
      response.write(`${event.type ? `event: ${event.type}\n` : ""}data: ${JSON.stringify(event)}\n\n`);
    }
    response.end();
  }).unref();
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  model.url = `http://127.0.0.1:${server.address().port}`;
  return model;
}
