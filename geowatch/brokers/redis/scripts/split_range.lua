#!lua flags=no-writes
-- Splits a range into parts without sending the entries. A part is one page, and then the rest
-- of that page's last millisecond, which the sequence numbers count without a read.
-- KEYS: the stream. ARGV: from, to, page size, maximum number of pages.
-- Returns for each part its first id, the page's length, the page's last id, and its own last id.
local from, to, parts = ARGV[1], ARGV[2], {}
for _ = 1, tonumber(ARGV[4]) do
  local page = redis.call('XRANGE', KEYS[1], from, to, 'COUNT', ARGV[3])
  if #page == 0 then break end
  local paged = page[#page][1]
  local millisecond = string.match(paged, '%d+')
  local limit = millisecond == string.match(to, '%d+') and to or millisecond
  local last = redis.call('XREVRANGE', KEYS[1], limit, paged, 'COUNT', 1)[1][1]
  parts[#parts + 1] = {page[1][1], #page, paged, last}
  from = '(' .. last
end
return parts
