// Runs the cells of a session. What a cell declares at its top level lasts, and can be declared again.
// `../driver.rs` has the protocol.
"use strict";

const { createRequire } = require("node:module");
const { Socket } = require("node:net");
const { inspect } = require("node:util");
const { runInThisContext } = require("node:vm");
const { Worker } = require("node:worker_threads");
const imports = require("./imports.cjs");
const { Source, attempt, describe, hooks, withoutTypes } = require("./source.cjs");

const { process } = globalThis;
const control = new Socket({ fd: 3 });
const root = process.cwd();
const file = `${root}/session.cjs`;
/** Packages look for these, to tell where they run. */
const TELLTALES = ["window", "document", "self", "define", "module", "exports"];
/** Has the variables whose names are those of globals. As globals themselves, they would break packages. */
const shadows = Object.create(null);
const declared = new Set();
let count = 0;
let current = { env: {} };

function declare(name) {
  if (declared.has(name)) return;
  declared.add(name);
  if (name in globalThis || TELLTALES.includes(name)) shadows[name] = globalThis[name];
  else runInThisContext(`let ${name}`);
}

function namesIn(pattern) {
  if (pattern?.type === "Identifier") return [pattern.name];
  const parts = pattern?.properties ?? pattern?.elements ?? [pattern?.value ?? pattern?.left ?? pattern?.argument];
  return parts.filter(Boolean).flatMap(namesIn);
}

/** Turns a declaration of variables into assignments. `loop` is the one whose head it is in. Returns their names. */
function assignVariables(source, { start, end, kind, declarations }, loop) {
  if (loop?.left) {
    source.replace(start, start + kind.length, "");
  } else {
    source.replace(start, start + kind.length, "void ");
    if (!loop && source.code[end - 1] !== ";") source.replace(end, end, ";");
    for (const one of declarations) source.wrap(one, "(", one.init || kind === "var" ? ")" : " = undefined)");
  }
  return declarations.flatMap(({ id }) => namesIn(id));
}

/** Turns each declaration that is to last into an assignment. Returns the statements that have to come first. */
function assignAll(source) {
  const [functions, imported] = [[], []];
  for (let statement of source.statements) {
    if (statement.type.startsWith("Export") && statement.declaration) {
      source.replace(statement.start, statement.declaration.start, ";");
      statement = statement.declaration;
      if (statement.id === null) source.wrap(statement, "(", ");");
    }
    const { type, id, kind } = statement;
    if (type === "ImportDeclaration") {
      const { names, assignment } = source.takeImport(statement);
      names.forEach(declare);
      imported.push(assignment);
    }
    if (kind === "let" || kind === "const") assignVariables(source, statement).forEach(declare);
    if (type === "ClassDeclaration" && id) source.wrap(statement, `;${id.name} = `, ";");
    if (type === "FunctionDeclaration" && id) {
      // It is hoisted under another name, so that even the calls in its own cell go to the variable that lasts.
      const hoisted = source.unusedName(`${id.name}$${functions.length}$`);
      source.replace(id.start, id.end, hoisted);
      functions.push(`${id.name} = __cell.rename(${hoisted}, "${id.name}");`);
    }
    if (id && type.endsWith("Declaration")) declare(id.name);
  }
  const loops = source.findAtTop(({ type }) => type.startsWith("For"));
  for (const variables of source.findAtTop(({ kind }) => kind === "var")) {
    const loop = loops.find(({ init, left }) => variables === (init ?? left));
    assignVariables(source, variables, loop).forEach(declare);
  }
  return [...functions, ...imported];
}

/** Returns the code as an async function. Its argument wraps what it awaits, and never settles after an interrupt. */
function rewrite(code) {
  // As in a console, a cell that can be an object is not a block.
  const isBraced = /^\s*\{/.test(code) && /\}\s*$/.test(code);
  const source = (isBraced && attempt(() => new Source(`(${code})`))) || new Source(code.replace(/^#!/, "//"));
  if (source.mentions("module", "exports") && !declared.has("module")) {
    ["module", "exports"].forEach(declare);
    shadows.module = globalThis.require.main = { exports: (shadows.exports ??= {}), filename: file };
  }
  for (const { body } of source.findAtTop((node) => node.type === "ForOfStatement" && node.await)) {
    source.wrap(body, "{ await __unlessInterrupted(); ", " }");
  }
  const first = assignAll(source);
  const last = source.lastExpression();
  if (last) source.wrap(last, "return (", ")");
  for (const { argument } of source.findAtTop(({ type }) => type === "AwaitExpression")) {
    source.wrap(argument, " __unlessInterrupted(", ")");
  }
  source.redirectDynamicImports();
  for (const { start, end } of source.find(({ meta }) => meta?.name === "import")) source.replace(start, end, "__cell.meta");
  const scope = Object.keys(shadows).length ? "with (__cell.shadows) " : "";
  return `${scope}(async (__unlessInterrupted) => { ${first.join(" ")}\n${source}\n})`;
}

function run(cell) {
  for (const name of Object.keys(current.env)) delete process.env[name];
  Object.assign(process.env, cell.env);
  imports.configure(file, cell.packages);
  current = cell;
  const never = new Promise(() => {});
  const unlessInterrupted = async (awaited) => {
    try {
      return await awaited;
    } finally {
      if (cell.isOver) await never;
    }
  };
  const evaluate = async () => {
    const options = { filename: `<cell ${++count}>`, lineOffset: -1 };
    return describe(await runInThisContext(rewrite(withoutTypes(cell)), options)(unlessInterrupted));
  };
  evaluate().then(
    (value) => reply(cell, { exit_code: 0, value }),
    (error) => {
      report(error);
      reply(cell, { exit_code: 1 });
    },
  );
}

/** It waits for what is ready to be printed, and for the output to be written. */
function reply(cell, answer) {
  if (cell.isOver) return;
  cell.isOver = true;
  const send = () => control.write(`${JSON.stringify(answer)}\n`);
  setImmediate(() => process.stdout.write("", () => process.stderr.write("", send)));
}

function report(error) {
  const isOwn = (line) => !line.includes(__dirname) && !/^\s+at .*\bnode:/.test(line);
  const text = typeof error === "string" ? error : error?.loc ? `SyntaxError: ${error.message}` : inspect(error);
  process.stderr.write(`${text.split("\n").filter(isOwn).join("\n")}\n`);
}

hooks.rename = (hoisted, name) => Object.defineProperty(hoisted, "name", { value: name });
Object.assign(hooks, { shadows, meta: { url: `file://${file}`, dirname: root, filename: file } });
Object.assign(globalThis, { require: createRequire(file), __dirname: root, __filename: file });
process.on("uncaughtException", report).on("SIGINT", () => {});

const answered = new Int32Array(new SharedArrayBuffer(4));
new Worker(`${__dirname}/watchdog.cjs`, { workerData: answered, execArgv: [] }).on("message", (id) => {
  Atomics.add(answered, 0, 1);
  Atomics.notify(answered, 0);
  if (id === current.id) reply(current, { exit_code: 1, was_interrupted: true });
});
let received = "";
control.setEncoding("utf8").on("close", () => process.exit());
control.on("data", (text) => {
  received += text;
  if (!text.endsWith("\n")) return;
  const cell = JSON.parse(received);
  received = "";
  // Code that is broken off takes its caller with it, which must not be the stream.
  setImmediate(run, cell);
});
