// A plain web server, which is measured directly and behind a link. Usage: site.mjs PORT FILE
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';

const [port, file] = process.argv.slice(2);
const content = readFileSync(file);

const server = createServer((request, response) => response.end(request.url === '/file' ? content : 'hello\n'));
server.listen(Number(port), '127.0.0.1', () => console.log('listening'));
