// Runs one program from a file of its own: as CommonJS if it is written as that, and else as a module that also has `require`.
// `../driver.rs` has the protocol.
"use strict";

const fs = require("node:fs");
const Module = require("node:module");
const { dirname } = require("node:path");
const { compileFunction } = require("node:vm");
const { Source, attempt, describe, withoutTypes } = require("./source.cjs");

const CONTROL = 3;

function readCell() {
  const pieces = [];
  while (pieces.at(-1)?.at(-1) !== 10) {
    const piece = Buffer.allocUnsafe(1 << 16);
    pieces.push(piece.subarray(0, fs.readSync(CONTROL, piece) || process.exit(1)));
  }
  return JSON.parse(Buffer.concat(pieces));
}

function run(cell, code) {
  // Code that cannot be parsed runs as it is, so that Node's own error names the fault.
  const source = attempt(() => new Source(code));
  const wrapper = ["exports", "require", "module", "__filename", "__dirname"];
  const isScript =
    source?.mentions("require", "module", "exports") &&
    source.findAtTop(({ type }) => type === "AwaitExpression").length === 0 &&
    attempt(() => compileFunction(code, wrapper));
  const [file, root] = [`${cell.file}.${isScript ? "cjs" : "mjs"}`, dirname(cell.file)];

  const last = source?.lastExpression();
  // An error quotes its line as it is here. In a child process that runs the file, this sets a plain property.
  if (last) source.wrap(last, `${source.mentions("process") ? "globalThis." : ""}process.lastValue = (`, ")");
  // To wait for a promise that the code has a name for would change how its rejection is handled.
  const set = (value) => (value instanceof Promise && last.type !== "Identifier" ? value.then(show) : show(value));
  Object.defineProperty(process, "lastValue", { set });
  if (cell.packages.names.some((name) => fs.existsSync(`${root}/node_modules/${name}`))) {
    const imports = require("./imports.cjs");
    imports.configure(file, cell.packages);
    source?.redirectDynamicImports();
    const listed = source?.statements.filter((one) => one.type === "ImportDeclaration" && imports.isListed(one.source.value));
    const first = listed?.map((statement) => `const ${source.takeImport(statement).assignment} `);
    if (first?.length) source.prepend(first.join(""));
  }

  if (!isScript) Object.assign(globalThis, { require: Module.createRequire(file), __dirname: root, __filename: file });
  if (!isScript && source?.mentions("module")) {
    globalThis.module = globalThis.require.main = { exports: {}, filename: file };
  }
  fs.writeFileSync(file, `${source ?? code}`);
  Object.assign(process.env, cell.env);
  process.argv[1] = file;
  Module.runMain();
}

function show(value) {
  attempt(() => fs.writeSync(CONTROL, `${JSON.stringify({ exit_code: 0, value: describe(value) })}\n`));
}

const cell = readCell();
let code;
try {
  code = withoutTypes(cell);
} catch (reason) {
  console.error(reason);
  process.exit(1);
}
run(cell, code);
