// Lets npm start no program. Before version 11, it runs the `prepare` script of a git dependency whatever it is told.
"use strict";

const processes = require("node:child_process");

function refuse() {
  throw new Error("A dependency is not from the registry. Run npm yourself, in a sandbox with network.");
}

Object.assign(processes, { spawnSync: refuse, execSync: refuse, execFileSync: refuse });
processes.ChildProcess.prototype.spawn = refuse;
