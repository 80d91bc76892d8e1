// A PNG of one pixel, and the call that makes it.
export const png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";
export const drawing = { language: "python", code: `import base64; open("a.png", "wb").write(base64.b64decode("${png}"))` };
