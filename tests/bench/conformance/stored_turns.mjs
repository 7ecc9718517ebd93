// Have the Vercel AI SDK's default OpenAI provider take three turns with a tool. It names earlier
// answers by `item_reference`. Exits with 1 unless the tool ran in each turn, and 90% of every
// prompt after the first was cached. Run it in a folder with `npm install ai @ai-sdk/openai zod`:
//
//     node --input-type=module - http://127.0.0.1:8000 MODEL < stored_turns.mjs
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [url, name] = process.argv.slice(2);
const asked = [];
const rules = Array.from({ length: 45 }, (_, n) => `Rule ${n}: report station ${n} in one short sentence.`);
const settings = {
  model: createOpenAI({ baseURL: `${url}/v1`, apiKey: "none" })(name),
  system: rules.join(" "),
  temperature: 0,
  maxOutputTokens: 48,
  stopWhen: stepCountIs(2),
  prepareStep: ({ stepNumber }) => (stepNumber ? {} : { toolChoice: { type: "tool", toolName: "get_temperature" } }),
  tools: {
    get_temperature: tool({
      description: "Get the current temperature in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: ({ city }) => {
        asked.push(city);
        return `It is 17 degrees in ${city}.`;
      },
    }),
  },
};
const messages = [];
const shares = [];
for (const city of ["Oslo", "Lima", "Pune"]) {
  messages.push({ role: "user", content: `What is the temperature in ${city}?` });
  const result = await generateText({ ...settings, messages });
  messages.push(...result.response.messages);
  for (const { usage } of result.steps) {
    shares.push(usage.inputTokenDetails.cacheReadTokens / usage.inputTokens);
    console.log(`${city}: ${usage.inputTokens} prompt tokens, ${(100 * shares.at(-1)).toFixed(1)}% cached`);
  }
}
console.log(`The tool got ${asked}.`);
process.exitCode = asked.length >= 3 && Math.min(...shares.slice(1)) >= 0.9 ? 0 : 1;
