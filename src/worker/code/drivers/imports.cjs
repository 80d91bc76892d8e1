// The code's own imports get a listed package from the sandbox's environment, even where the project has another version.
"use strict";

const Module = require("node:module");
const { dirname } = require("node:path");
const { hooks } = require("./source.cjs");

let listed = { names: [] };
let own;

/** Stands for a file that need not exist: it resolves names, and imports, as that would. */
function place(file) {
  const module = Object.assign(new Module(file), { filename: file, paths: Module._nodeModulePaths(dirname(file)) });
  module._compile("exports.load = (name, options) => import(name, options)", file);
  return module;
}

function isListed(specifier) {
  return listed.names.some((name) => specifier === name || specifier.startsWith(`${name}/`));
}

/** `file` is the code's own. */
function configure(file, { names, directories: [directory] }) {
  own = own?.filename === file ? own : place(file);
  if (directory && directory !== listed.directory) listed = { directory, module: place(`${directory}/index.cjs`) };
  listed.names = directory ? names : [];
}

const resolve = Module._resolveFilename;
Module._resolveFilename = (specifier, parent, ...rest) => {
  const isOwn = own && parent?.filename === own.filename;
  return resolve.call(Module, specifier, isOwn && isListed(specifier) ? listed.module : parent, ...rest);
};

hooks.import = (specifier, options) => (isListed(`${specifier}`) ? listed.module : own).exports.load(specifier, options);

/** `null` stands for the whole module. */
hooks.importNames = async (specifier, options, names) => {
  const module = await hooks.import(specifier, options);
  return names.map((name) => {
    if (name === null || name in module) return name === null ? module : module[name];
    throw new SyntaxError(`The module '${specifier}' does not provide an export named '${name}'`);
  });
};

module.exports = { configure, isListed };
