// Node loads this first in a trial's child. Before version 24, it reads no proxy from the environment by itself.
"use strict";
const http = require("node:http");
const https = require("node:https");
const tls = require("node:tls");

// The hook is inherited with NODE_OPTIONS, perhaps by a process that was given no proxy.
if (process.env.AES_PROXY) {
  const proxy = new URL(process.env.AES_PROXY);
  routeFetch(proxy);
  routeAgents(proxy, http.Agent, (socket) => socket);
  routeAgents(proxy, https.Agent, (socket, options) => tls.connect({ ...options, path: undefined, socket }));
}

/** Below redirects, so that each hop is seen. The `undici` package shares this dispatcher. */
function routeFetch(proxy) {
  if (typeof Headers === "undefined") return;
  new Headers(); // This loads the client, which makes its dispatcher.
  // Where both are there, the older one hands its requests to the newer.
  const [dispatcher] = [2, 1].flatMap((version) => globalThis[Symbol.for(`undici.globalDispatcher.${version}`)] ?? []);
  if (!dispatcher) return;
  const dispatch = dispatcher.dispatch;
  dispatcher.dispatch = function (options, handler) {
    const origin = new URL(options.origin).origin;
    const routed = { ...options, origin: proxy.origin, path: `/${proxy.password}/to/${origin}${options.path}` };
    return dispatch.call(this, origin === proxy.origin ? options : routed, handler);
  };
}

/** Each connection of the `http` and `https` modules becomes a tunnel. */
function routeAgents(proxy, Agent, finish) {
  const connect = Agent.prototype.createConnection;
  Agent.prototype.createConnection = function (options, done) {
    const host = options.host ?? "localhost";
    const place = `${host.includes(":") ? `[${host}]` : host}:${options.port}`;
    if (place === proxy.host || options.socketPath || options.socket || typeof done !== "function") {
      return connect.apply(this, arguments);
    }
    const headers = { "proxy-authorization": `Basic ${Buffer.from(`aes:${proxy.password}`).toString("base64")}` };
    http
      .request({ host: proxy.hostname, port: proxy.port, method: "CONNECT", path: place, headers, agent: false })
      .once("connect", (_, socket) => done(null, finish(socket, options)))
      .once("error", done)
      .end();
    return undefined;
  };
}
