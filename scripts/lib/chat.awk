# Prints a trace of multi-turn chats. Each turn sends the whole chat again: one of a few shared
# system prompts, the earlier turns, and some new blocks.

# awk's own generator differs between implementations, and the demo's figures should not.
function pick(limit) {
  state = (state * 48271) % 2147483647
  return state % limit
}

function fresh(count,    ids) {
  while (count-- > 0) ids = ids ", " blocks++
  return ids
}

BEGIN {
  state = 1
  for (n = 0; n < 4; n++) system_prompt[n] = substr(fresh(4 + 2 * n), 3)
  for (request = 0; request < 3000; request++) {
    user = pick(40)
    if (turns_left[user]-- <= 0) {
      chat[user] = system_prompt[pick(4)]
      turns_left[user] = pick(8)
    }
    chat[user] = chat[user] fresh(1 + pick(6))
    print "{\"hash_ids\": [" chat[user] "]}"
  }
}
