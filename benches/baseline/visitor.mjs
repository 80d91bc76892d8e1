// Requests a URL on loopback again and again, over one connection, and prints the median in milliseconds.
import assert from 'node:assert';
import { Agent, get } from 'node:http';
import { text } from 'node:stream/consumers';

const ROUNDS = 1000;
const { host, port } = new URL(process.argv[2]);
const options = { host: '127.0.0.1', port, headers: { host }, agent: new Agent({ keepAlive: true }) };

const times = [];
for (let round = 0; round < ROUNDS; round++) {
  const began = performance.now();
  const body = await text(await new Promise((resolve) => get(options, resolve)));
  times.push(performance.now() - began);
  assert.equal(body, 'hello\n');
}
// The first half warms up.
console.log(times.slice(ROUNDS / 2).toSorted((a, b) => a - b)[ROUNDS / 4]);
