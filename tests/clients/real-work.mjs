// Three whole jobs of an agent's. The argument names one.
import assert from "node:assert/strict";
import { call, client, create, install, run, startDjango } from "./agent.mjs";

const jobs = {
  async login() {
    await startDjango();
    const browse = async (args) => (await call("sandbox_browse", { session: true, ...args })).content[0].text;
    const control = (page, name) => page.match(new RegExp(`- ${name}[^\\n]* \\[(e\\d+)\\]`, "i"))[1];
    const form = await browse({ url: "localhost:8000/admin/" });
    const actions = [
      { action: "type", target: control(form, 'textbox "Username'), text: "admin" },
      { action: "type", target: control(form, 'textbox "Password'), text: "tulip-42" },
      { action: "click", target: control(form, 'button "Log in') },
    ];
    const home = await browse({ actions });
    assert.match(home, /^Title: Site administration.*\nURL: http:\/\/localhost:8000\/admin\/\nConsole errors: none/);
    const users = await browse({ actions: [{ action: "click", target: control(home, 'link "Users') }], width: 390 });
    assert.match(users, /^Title: Select user to change[^]*a@example\.com[^]*Failed requests: none/);
  },

  async analysis() {
    const rows = ["north,1,10", "south,1,4", "north,2,20", "south,2,5"].map((row) => `${row}${",0".repeat(20)}`);
    const columns = Array.from({ length: 20 }, (_, index) => `unused_${index}`);
    await create({}, { "sales.csv": `region,month,amount,${columns}\n${rows.join("\n")}\n` });
    await install("pandas", "matplotlib");
    const cell = (code, session = true) => call("run_code", { language: "python", session, code });
    const images = ({ content }) => content.filter(({ type }) => type === "image").map(({ data }) => Buffer.from(data, "base64"));

    const loaded = await cell("import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales");
    assert.match(loaded.structuredContent.value, /region +month +amount[^]*unused_10[^]*unused_19/);
    assert.equal((await cell("totals = sales.groupby('region').amount.sum()")).structuredContent.value, undefined);
    assert.match((await cell("totals")).content[0].text, /^\[value\]\nregion\nnorth +30\nsouth +9\n/);
    const chart = await cell("import matplotlib.pyplot as plt\ntotals.plot.bar()\nplt.show()");
    const [png, ...others] = images(chart);
    assert.deepEqual([png.toString("latin1", 1, 4), others, chart.structuredContent.files], ["PNG", [], []]);
    assert.deepEqual(Buffer.from(await (await fetch(chart.structuredContent.charts[0].url)).arrayBuffer()), png);

    assert.equal(images(await cell("totals.plot.line()")).length, 1);
    assert.equal(images(await cell("plt.show()")).length, 0);
    assert.equal(images(await cell("plt.plot([1]); plt.savefig('first.png')")).length, 1);
    assert.equal((await cell("plt.plot([2])\nlen(plt.gca().lines)")).structuredContent.value, "1");
    const alone = "import matplotlib; matplotlib.use('Agg')\nimport matplotlib.pyplot as plt, PIL.Image\nplt.plot([1]); plt.show(); PIL.Image.new('L', (9, 9)).show()";
    assert.equal(images(await cell(alone, false)).length, 2);
  },

  async suite() {
    await create({ network: "public" });
    await run("pip download -q --no-binary markupsafe markupsafe==3.0.2 && tar -xzf markupsafe-3.0.2.tar.gz");
    const { stdout } = await run("cd markupsafe-3.0.2 && pip install -q . pytest && pytest -q");
    assert.match(stdout, /\b\d\d passed/);
  },
};
await jobs[process.argv[2]]();
await client.close();
