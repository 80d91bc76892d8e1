// Reads and rewrites a cell's code. No rewrite moves anything to another line, so that errors name the right one.
"use strict";

const acorn = require("internal/deps/acorn/acorn/dist/acorn");
const Module = require("node:module");
const { inspect } = require("node:util");

const { process } = globalThis;
const MAX_VALUE = 6000;
const FUNCTIONS = new Set(["FunctionDeclaration", "FunctionExpression", "ArrowFunctionExpression", "StaticBlock"]);

// The code's own children must not get the driver's options.
process.execArgv = [];

/** What rewritten code calls. */
const hooks = {};
Object.defineProperty(globalThis, "__cell", { value: hooks });

function withoutTypes({ language, code }) {
  if (language !== "typescript") return code;
  if (!Module.stripTypeScriptTypes) {
    throw `TypeScript needs Node 22.13 or later, and this is ${process.version}. Write JavaScript, or use an image with a newer Node.`;
  }
  const { emitWarning } = process;
  process.emitWarning = () => {};
  try {
    return Module.stripTypeScriptTypes(code);
  } catch (error) {
    // Enums and the like have to be compiled, which not every Node can do.
    try {
      return Module.stripTypeScriptTypes(code, { mode: "transform" });
    } catch {
      throw `SyntaxError: ${error.message}`;
    }
  } finally {
    process.emitWarning = emitWarning;
  }
}

class Source {
  #edits = [];

  /** It takes what a module or a CommonJS script may have. */
  constructor(code) {
    this.code = code;
    this.statements = acorn.parse(code, {
      ecmaVersion: "latest",
      allowAwaitOutsideFunction: true,
      allowHashBang: true,
      allowImportExportEverywhere: true,
      allowReturnOutsideFunction: true,
      preserveParens: true,
    }).body;
  }

  /** Every node for which `test(node, isInFunction)` holds. */
  find(test) {
    const found = [];
    const waiting = this.statements.map((statement) => [statement, false]);
    for (const [node, isInFunction] of waiting) {
      if (test(node, isInFunction)) found.push(node);
      for (const child of Object.values(node).flat()) {
        if (typeof child?.type === "string") waiting.push([child, isInFunction || FUNCTIONS.has(node.type)]);
      }
    }
    return found;
  }

  /** The same, outside all functions. */
  findAtTop(test) {
    return this.find((node, isInFunction) => !isInFunction && test(node));
  }

  mentions(...names) {
    return this.find(({ type, name }) => type === "Identifier" && names.includes(name)).length > 0;
  }

  replace(start, end, text) {
    this.#edits.push({ start, end, text: text + this.code.slice(start, end).replace(/[^\n]/g, "") });
  }

  /** Puts text before the first statement, and before all other edits there. */
  prepend(text) {
    const [{ start }] = this.statements;
    this.#edits.unshift({ start, end: start, text });
  }

  /** Of two that wrap the same text, the later one is inside. */
  wrap({ start, end }, before, after) {
    this.#edits.push({ start, end: start, text: before });
    this.#edits.unshift({ start: end, end, text: after });
  }

  /** Returns the last statement's expression, if its value may be of interest. */
  lastExpression() {
    const last = this.statements.findLast(({ type }) => type !== "EmptyStatement");
    return last?.type === "ExpressionStatement" && last.expression.type !== "AssignmentExpression" ? last.expression : null;
  }

  /** Takes an import statement out. Returns its names, and `[names] = await …`, for the caller to put before the code. */
  takeImport({ start, end, source, specifiers, attributes = [] }) {
    const names = specifiers.map(({ local }) => local.name);
    const exported = specifiers.map(({ type, imported }) =>
      imported ? (imported.name ?? imported.value) : type === "ImportDefaultSpecifier" ? "default" : null,
    );
    const options = { with: Object.fromEntries(attributes.map(({ key, value }) => [key.name ?? key.value, value.value])) };
    const parameters = JSON.stringify([source.value, options, exported]).slice(1, -1);
    this.replace(start, end, ";");
    return { names, assignment: `[${names}] = await __cell.importNames(${parameters});` };
  }

  /** A name that starts with this one, and that the code does not have. */
  unusedName(name) {
    return this.code.includes(name) ? this.unusedName(`${name}$`) : name;
  }

  redirectDynamicImports() {
    for (const { start } of this.find(({ type }) => type === "ImportExpression")) this.replace(start, start, "__cell.");
  }

  toString() {
    const edits = this.#edits.sort(byPlace);
    let [text, done] = ["", 0];
    for (const edit of edits) {
      text += this.code.slice(done, edit.start) + edit.text;
      done = edit.end;
    }
    return text + this.code.slice(done);
  }
}

function attempt(work) {
  try {
    return work();
  } catch {
    return null;
  }
}

function byPlace(one, other) {
  return one.start - other.start || one.end - other.end;
}

/** A server, a timer or a stream is what a statement happened to return, and not its point. */
function describe(value) {
  if (value === undefined || typeof value?.unref === "function" || typeof value?.pipe === "function") return null;
  return inspect(value, { depth: 4, maxStringLength: MAX_VALUE }).slice(0, MAX_VALUE + 1).replace(/\p{Surrogate}/gu, "\ufffd");
}

module.exports = { Source, attempt, describe, hooks, withoutTypes };
