// One agent conversation through VS Code's own request builder and stream parser (@vscode/chat-lib).
// The transport, the sign-in and the tool loop are stand-ins for the editor's.
//
//   node vscode.cjs MODEL_JSON     an entry of chatLanguageModels.json; prints a JSON line for each round
const { readFileSync } = require("node:fs");
const Module = require("node:module");
const { dirname, join } = require("node:path");
const { Raw } = require("@vscode/prompt-tsx");

const entry = join(__dirname, "node_modules/@vscode/chat-lib/dist/src/main.js");
const internal = name => require(join(dirname(entry), "_internal", name));
const model = JSON.parse(process.argv[2]);

// The package does not export the function that builds its services.
function loadServiceFactory() {
  const main = Object.assign(new Module(entry), { filename: entry, paths: Module._nodeModulePaths(dirname(entry)) });
  main._compile(`${readFileSync(entry, "utf8")}\nmodule.exports = setupServices;`, entry);
  return main.exports;
}

// An object with the given members, whose other methods do nothing.
const quiet = (members = {}) => new Proxy(members, { get: (own, name) => (name in own ? own[name] : () => undefined) });

function connect() {
  const { Response } = internal("platform/networking/common/fetcherService");
  const { OpenAIEndpoint } = internal("extension/byok/node/openAIEndpoint");
  const counts = ["tokenLength", "countMessageTokens", "countMessagesTokens", "countToolTokens"];
  const services = loadServiceFactory()({
    editorInfo: { name: "vscode", version: "1" },
    editorPluginInfo: { name: "copilot-chat", version: "0.66.0" },
    logTarget: quiet(),
    telemetrySender: quiet(),
    tokenizerProvider: { acquireTokenizer: () => Object.fromEntries(counts.map(name => [name, async () => 1])) },
    copilotTokenManager: quiet({
      onDidCopilotTokenRefresh: () => quiet(),
      getCopilotToken: () => Promise.reject(new Error("not signed in")),
    }),
    fetcher: quiet({
      getUserAgentLibrary: () => "node",
      makeAbortController: () => new AbortController(),
      async fetch(url, { method, headers, json, signal }) {
        if (url !== model.url) throw new Error(`refused to fetch ${url}`);
        headers = { ...headers, "User-Agent": "GitHubCopilotChat/0.66.0" };
        const got = await fetch(url, { method, headers, signal, body: JSON.stringify(json) });
        return new Response(got.status, got.statusText, got.headers, got.body, "node", () => {}, "", "");
      },
    }),
  });
  const capabilities = {
    type: "chat",
    family: model.id,
    tokenizer: "o200k_base",
    supports: { streaming: true, tool_calls: model.toolCalling, vision: model.vision, thinking: model.thinking },
    limits: {
      max_prompt_tokens: model.maxInputTokens,
      max_output_tokens: model.maxOutputTokens,
      max_context_window_tokens: model.maxInputTokens + model.maxOutputTokens,
    },
  };
  const metadata = { id: model.id, name: model.name, vendor: "CustomEndpoint", version: "1", capabilities };
  if (model.url.endsWith("/responses")) metadata.supported_endpoints = ["/responses"];
  return services.createInstance(OpenAIEndpoint, metadata, "", model.url);
}

async function ask(endpoint, messages) {
  const parameters = { type: "object", properties: { path: { type: "string" } } };
  const round = { text: "", thinking: "", calls: [] };
  const request = {
    messages,
    debugName: "live",
    location: internal("platform/chat/common/commonTypes").ChatLocation.Other,
    requestOptions: { tools: [{ type: "function", function: { name: "read", description: "Reads", parameters } }] },
    async finishedCb(_sofar, _index, { text, thinking, copilotToolCalls }) {
      round.text += text ?? "";
      round.thinking += thinking?.text ?? "";
      round.thinkingId ||= thinking?.id;
      round.encrypted ||= thinking?.encrypted;
      round.calls.push(...(copilotToolCalls ?? []));
    },
  };
  const outcome = await endpoint.makeChatRequest2(request, internal("util/vs/base/common/cancellation").CancellationToken.None);
  return { ...round, outcome: outcome.type, shown: JSON.stringify([outcome.reason, outcome.reasonDetail, outcome.streamError]) };
}

async function main() {
  const { Text, Opaque } = Raw.ChatCompletionContentPartKind;
  const { ThinkingData } = internal("platform/endpoint/common/endpointTypes").CustomDataPartMimeTypes;
  const say = (role, text, more) => ({ role, content: [{ type: Text, text }], ...more });
  const endpoint = connect();
  const messages = [say(Raw.ChatRole.User, "What is in the file?")];
  while (messages.length < 8) {
    const round = await ask(endpoint, messages);
    console.log(JSON.stringify(round));
    if (!round.calls.length) break;
    const toolCalls = round.calls.map(({ id, ...call }) => ({ id, type: "function", function: call }));
    const turn = say(Raw.ChatRole.Assistant, round.text, { toolCalls });
    if (round.thinkingId) {
      // The editor keeps reasoning only if it has an id.
      turn.content.push({ type: Opaque, value: { type: ThinkingData, thinking: { id: round.thinkingId, text: round.thinking, encrypted: round.encrypted } } });
    }
    messages.push(turn, ...toolCalls.map(({ id }) => say(Raw.ChatRole.Tool, "FILE-TEXT", { toolCallId: id })));
  }
}

main().then(() => process.exit());
