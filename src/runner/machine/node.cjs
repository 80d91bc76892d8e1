// Every Node process in a workspace loads this first.
"use strict";

// npm installs into the nearest directory above that has a node_modules. The one at the root only lends packages.
if (/(^|\/)np[mx](-cli\.js)?$/.test(process.argv[1] ?? "")) {
  const files = require("node:fs/promises");
  const { stat } = files;
  files.stat = (path, ...rest) => stat(path === "/node_modules" ? "" : path, ...rest);
}
