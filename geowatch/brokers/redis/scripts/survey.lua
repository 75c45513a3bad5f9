#!lua flags=no-writes
-- Cuts a range into stretches without sending the entries. A stretch is one page, and then the rest
-- of that page's last millisecond, which the sequence numbers count without a read.
-- KEYS: the stream. ARGV: from, to, page size, most pages.
-- Returns for each stretch its first id, the page's length, the page's last id, and its own last id.
local from, to, stretches = ARGV[1], ARGV[2], {}
for _ = 1, tonumber(ARGV[4]) do
  local page = redis.call('XRANGE', KEYS[1], from, to, 'COUNT', ARGV[3])
  if #page == 0 then break end
  local paged = page[#page][1]
  local millisecond = string.match(paged, '%d+')
  local limit = millisecond == string.match(to, '%d+') and to or millisecond
  local last = redis.call('XREVRANGE', KEYS[1], limit, paged, 'COUNT', 1)[1][1]
  stretches[#stretches + 1] = {page[1][1], #page, paged, last}
  from = '(' .. last
end
return stretches
