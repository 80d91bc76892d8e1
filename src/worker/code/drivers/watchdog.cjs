// A session's second thread. It passes on the id of a cell to interrupt, and breaks off code that does not let go.
"use strict";

const { Session } = require("node:inspector");
const { Socket } = require("node:net");
const { createInterface } = require("node:readline");
const { parentPort, workerData: answered } = require("node:worker_threads");

const PATIENCE_MS = 300;

createInterface({ input: new Socket({ fd: 4 }) }).on("line", (id) => {
  const before = Atomics.load(answered, 0);
  parentPort.postMessage(id);
  if (Atomics.wait(answered, 0, before, PATIENCE_MS) !== "timed-out") return;
  const session = new Session();
  session.connectToMainThread();
  session.post("Runtime.terminateExecution", () => {
    session.disconnect();
    // It may have been the first message that was broken off.
    parentPort.postMessage(id);
  });
});
