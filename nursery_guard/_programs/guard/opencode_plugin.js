// Runs inside opencode. It reports to the guard, and sends requests for models through the relay.

export const NurseryGuard = async ({ client }, { hook, relays, addedVariables }) => {
  for (const name of addedVariables) delete process.env[name]
  // An opencode that a model starts in its shell gets this plugin too, but no person's prompt.
  const isFirst = (process.env.NURSERY_GUARD_OPENCODE ??= `${process.pid}`) === `${process.pid}`
  const send = globalThis.fetch

  // opencode does not wait for the handler of an event, so a queue keeps the reports in order.
  let queue = Promise.resolve()
  const report = (message) => {
    const answer = queue.then(async () => {
      const response = await send(hook, { method: "POST", body: JSON.stringify(message) })
      if (!response.ok) throw new Error(`status ${response.status}`)
      return response.json()
    })
    queue = answer.catch(() => {})
    return answer.catch(() => ({ refusal: "nursery-guard does not answer, so this is refused." }))
  }

  // A baseURL in the settings would switch its provider on, and a sign-in plugin can overrule it.
  globalThis.fetch = Object.assign(async (target, options) => {
    const isRequest = target instanceof Request
    const headers = new Headers(options?.headers ?? (isRequest ? target.headers : {}))
    if (!headers.has("x-opencode-session-id")) return send(target, options)
    await queue
    const url = new URL(isRequest ? target.url : target)
    if (url.origin in relays) {
      const relayed = relays[url.origin] + url.pathname + url.search
      return send(isRequest ? new Request(relayed, target) : relayed, options)
    }
    const session = headers.get("x-opencode-session-id")
    const parent = headers.get("x-opencode-parent-session-id")
    const { refusal } = await report({ type: "unrelayed", host: url.host, session, parent })
    if (refusal) return Response.json({ error: { message: refusal } }, { status: 400 })
    return send(target, options)
  }, send)

  return {
    "tool.execute.before": async (call, { args }) => {
      if (call.tool !== "task") return
      const { refusal } = await report({ type: "task", ...call, args })
      if (refusal) throw new Error(refusal)
    },
    "chat.message": async ({ sessionID }, { parts }) => {
      const { data: session } = await client.session.get({ path: { id: sessionID } })
      if (!isFirst || !session || session.parentID) return
      const typed = parts.filter((part) => part.type === "text" && !part.synthetic)
      const { message } = await report({ type: "prompt", text: typed[0]?.text })
      if (message) client.tui.showToast({ body: { message, variant: "info" } }).catch(() => {})
    },
    event: async ({ event: { type, properties } }) => {
      const { sessionID, error, part } = properties ?? {}
      if (type === "session.idle" || type === "session.error") {
        await report({ type, sessionID, error: error?.name })
      } else if (type === "message.part.updated" && part.tool === "task") {
        const { status, metadata } = part.state
        await report({ type: "call", callID: part.callID, status, ...metadata })
      }
    },
  }
}
