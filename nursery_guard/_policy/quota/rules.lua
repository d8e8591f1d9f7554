-- The rules of a quota, for a Valkey or Redis server. This is `rules.py`, function for function,
-- and the reasons are there. The one difference is that `step` changes the state that it is given.

local WISH_LIFE = 2
local REMEMBER = 600
local REGROUP = 3
local ROUNDING = 1e-6
local INFINITY = math.huge

-- cjson keeps only 14 digits of a number, and cannot tell an empty list from an empty object.
-- Keys are sorted, so equal values give equal text.
local LIST = {}

local function encode(value)
  if type(value) == "number" then
    return string.format("%.17g", value)
  elseif type(value) ~= "table" then
    return cjson.encode(value)
  end
  local parts = {}
  if getmetatable(value) == LIST then
    for index, item in ipairs(value) do
      parts[index] = encode(item)
    end
    return "[" .. table.concat(parts, ",") .. "]"
  end
  for key, item in pairs(value) do
    parts[#parts + 1] = cjson.encode(key) .. ":" .. encode(item)
  end
  table.sort(parts)
  return "{" .. table.concat(parts, ",") .. "}"
end

local function copy(map)
  local copied = {}
  for key, value in pairs(map) do
    copied[key] = value
  end
  return copied
end

local function after(times, now)
  local kept = {}
  for name, time in pairs(times) do
    if time > now then
      kept[name] = time
    end
  end
  return kept
end

local function advance(state, wall)
  local now = state.clock + math.max(0, wall - state.wall)
  state.wall, state.clock = wall, now
  state.requests = after(state.requests, now)
  state.tokens = after(state.tokens, now)
  state.pauses = after(state.pauses, now)
  for name, process in pairs(state.processes) do
    if process.expires + REMEMBER <= now then
      state.processes[name] = nil
    end
  end
  return state
end

local function live_processes(state)
  local live = {}
  for name, process in pairs(state.processes) do
    if process.expires > state.clock then
      live[name] = process
    end
  end
  return live
end

local function first_state(message, wall)
  return {
    origin = message.process .. ":" .. message.standing.number,
    wall = wall,
    clock = 0,
    settings = message.settings,
    spent = 0,
    least_spent = 0,
    closed_until = 0,
    turns = 0,
    requests = {},
    tokens = {},
    pauses = {},
    processes = {},
  }
end

local function draw(bucket, line, seconds, now)
  bucket[line] = math.max(bucket[line] or 0, now) + seconds
end

local function was_lost(state, previous, known)
  if not previous or known.origin ~= state.origin then
    return true
  end
  return previous.expires <= state.clock or previous.standing.spent < known.spent
end

local function record_spending(state, message, previous)
  local known, spent = message.known, message.standing.spent
  local recorded = 0
  if previous then
    recorded = previous.standing.spent
  elseif known and known.origin == state.origin then
    recorded = known.spent
  end
  state.spent = state.spent + (spent - recorded)
  if known then
    state.least_spent = math.max(state.least_spent, known.total + spent - known.spent)
  end
  if state.closed_until <= state.clock then
    state.spent = math.max(state.spent, state.least_spent)
  end
end

local function record_tokens(state, message, previous)
  if not previous then
    return
  end
  for line, extra in pairs(message.standing.extra_tokens) do
    local limits = state.settings.rates[line]
    if limits and limits.tokens_per_minute then
      local tokens = extra - (previous.standing.extra_tokens[line] or 0)
      draw(state.tokens, line, tokens * 60 / limits.tokens_per_minute, state.clock)
    end
  end
end

local function record_process(state, message, previous, takes_part)
  local waiters = {}
  local earlier = previous and previous.waiters or {}
  for _, wish in ipairs(takes_part and message.wishes or {}) do
    local turn
    if earlier[wish.id] then
      turn = earlier[wish.id].turn
    else
      state.turns = state.turns + 1
      turn = state.turns
    end
    waiters[wish.id] = { turn = turn, wish = wish }
  end
  state.processes[message.process] = {
    standing = message.standing,
    heard = state.clock,
    expires = state.clock + (takes_part and message.lease or 0),
    waiters = waiters,
  }
end

local function seconds_worth(limits, wish)
  local requests = 60 / (limits.requests_per_minute or INFINITY)
  return requests, wish.tokens * 60 / (limits.tokens_per_minute or INFINITY)
end

local function meter(state, buckets, wish)
  local limits = state.settings.rates[wish.line]
  if limits then
    local requests, tokens = seconds_worth(limits, wish)
    draw(buckets.requests, wish.line, requests, state.clock)
    draw(buckets.tokens, wish.line, tokens, state.clock)
  end
end

local function survey(state)
  local room = { held = {}, held_usd = 0 }
  room.requests, room.tokens = copy(state.requests), copy(state.tokens)
  local waiters = {}
  for name, process in pairs(live_processes(state)) do
    room.held_usd = room.held_usd + process.standing.held_usd
    for line, count in pairs(process.standing.held) do
      room.held[line] = (room.held[line] or 0) + count
    end
    if process.heard + WISH_LIFE > state.clock then
      for _, each in pairs(process.waiters) do
        waiters[#waiters + 1] = { turn = each.turn, owner = name, wish = each.wish }
      end
    end
  end
  table.sort(waiters, function(first, second)
    return first.turn < second.turn
  end)
  return room, waiters
end

local function ready_at(state, room, wish)
  local line = wish.line
  local ready = math.max(state.closed_until, state.pauses[wish.provider] or 0)
  local limits = state.settings.rates[line]
  if not limits then
    return ready
  end
  if (room.held[line] or 0) >= (limits.concurrent or INFINITY) then
    return INFINITY
  end
  local requests, tokens = seconds_worth(limits, wish)
  ready = math.max(ready, (room.requests[line] or 0) - math.max(0, limits.burst - requests))
  return math.max(ready, (room.tokens[line] or 0) - math.max(0, limits.burst - tokens))
end

local function can_pay(state, room, wish)
  local left = (state.settings.cap or INFINITY) - state.spent - room.held_usd
  return left > 0 and (wish.usd <= left or room.held_usd == 0)
end

local function take(state, room, wish)
  room.held[wish.line] = (room.held[wish.line] or 0) + 1
  room.held_usd = room.held_usd + wish.usd
  meter(state, room, wish)
end

local function grant(state, process, wish)
  local standing, line = process.standing, wish.line
  process.waiters[wish.id] = nil
  standing.queued[line] = standing.queued[line] - 1
  standing.held[line] = (standing.held[line] or 0) + 1
  standing.held_usd = standing.held_usd + wish.usd
  meter(state, state, wish)
end

local function empty_verdict()
  return { granted = setmetatable({}, LIST), crowded = false }
end

local function serve(state, asker)
  local now, verdict = state.clock, empty_verdict()
  if not next(state.processes[asker].waiters) then
    return verdict
  end
  local room, waiters = survey(state)
  local blocked = {}
  local short_of_dollars = false
  for _, waiter in ipairs(waiters) do
    local owner, wish, line = waiter.owner, waiter.wish, waiter.wish.line
    if not blocked[line] then
      local ready = ready_at(state, room, wish)
      if ready > now + ROUNDING then
        blocked[line] = ready
      elseif short_of_dollars or not can_pay(state, room, wish) then
        short_of_dollars = true
        blocked[line] = INFINITY
      end
    end

    if not blocked[line] then
      take(state, room, wish)
      if owner == asker then
        grant(state, state.processes[asker], wish)
        table.insert(verdict.granted, wish.id)
      end
    elseif owner == asker and blocked[line] == INFINITY then
      verdict.crowded = true
    elseif owner == asker then
      verdict.wait = math.min(verdict.wait or INFINITY, blocked[line] - now)
    end
  end
  return verdict
end

local function step(before, message, wall)
  local state = advance(before or first_state(message, wall), wall)
  if message.forget then
    state.processes[message.process] = nil
    return state, empty_verdict()
  end
  local previous = state.processes[message.process]
  if previous and previous.standing.number >= message.standing.number then
    return state, empty_verdict()
  end

  local others = live_processes(state)
  others[message.process] = nil
  local agrees = encode(state.settings) == encode(message.settings)
  if not next(others) and not agrees then
    state.settings, agrees = message.settings, true
    state.requests, state.tokens = {}, {}
  end
  local takes_part = message.lease > 0 and agrees
  if message.known and was_lost(state, previous, message.known) then
    state.closed_until = state.clock + REGROUP
  end
  record_spending(state, message, previous)
  record_tokens(state, message, previous)
  for provider, seconds in pairs(message.pauses) do
    state.pauses[provider] = math.max(state.pauses[provider] or 0, state.clock + seconds)
  end
  record_process(state, message, previous, takes_part)
  return state, serve(state, message.process)
end
