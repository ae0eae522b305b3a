local name = "sensord_" .. profile.name
local proto = Proto(name, profile.name .. " (learned by sensord)")
local is_text = profile.encoding == "text"
local numeric = {length = true, counter = true, integer = true, enum = true}

local fields = {
  type = ProtoField.string(name .. ".type", "type"),
  line = ProtoField.string(name .. ".line", "line"),
  data = ProtoField.bytes(name .. ".data", "data"),
}
for _, kind in ipairs(profile.types) do
  for _, field in ipairs(kind.fields) do
    field.is_number = not is_text and numeric[field.kind] and (field.size or 9) <= 8
    local make = (is_text or field.kind == "string") and ProtoField.string
      or field.is_number and ProtoField.uint64 or ProtoField.bytes
    fields[field.name] = fields[field.name] or make(name .. "." .. field.name, field.name)
  end
end
proto.fields = fields

local function set_of(bytes)
  local set = {}
  for _, byte in ipairs(bytes) do set[byte] = true end
  return set
end

local separators = set_of(profile.separators)
separators[10], separators[13] = true, true

local function integer(bytes, start, size, endian)
  local value = 0
  for index = 1, size do
    value = value * 256 + bytes:byte(start + (endian == "little" and size + 1 - index or index))
  end
  return value
end

local function word_start(bytes, wanted)
  local words = 0
  for index = 1, #bytes do
    if not separators[bytes:byte(index)] and (index == 1 or separators[bytes:byte(index - 1)]) then
      if words == wanted then return index - 1 end
      words = words + 1
    end
  end
  return #bytes
end

local function has_key(bytes, kind)
  local start = is_text and word_start(bytes, kind.key_at) or kind.key_at
  local stop = start + #kind.key
  return bytes:sub(start + 1, stop) == kind.key and not (is_text and bytes:sub(stop + 1, stop + 1):find("[%w_]"))
end

-- The fields of a message as {field, start, size}, and whether it fits the layout.
local function walk(bytes, kind)
  local spans, cursor, value = {}, 0, 0
  for _, field in ipairs(kind.fields) do
    local left, size = #bytes - cursor, field.size or 0
    if field.counted then
      size = value
    elseif field["until"] then
      local ends = set_of(field["until"])
      while size < left and not ends[bytes:byte(cursor + size + 1)] do size = size + 1 end
    elseif size == 0 then
      size = math.max(left - (field.leaves or 0), 0)
    end
    if size > left or (field.keyword and bytes:sub(cursor + 1, cursor + size) ~= field.keyword) then
      return spans, false
    end
    if size > 0 then spans[#spans + 1] = {field = field, start = cursor, size = size} end
    value, cursor = integer(bytes, cursor, math.min(size, 4), field.endian), cursor + size
  end
  return spans, true
end

-- The best type for a message: one with its key, then one that it fits, then one of its direction.
local function classify(bytes, to_server)
  local best = {rank = 0, spans = {}}
  for _, kind in ipairs(profile.types) do
    if #kind.key == 0 or has_key(bytes, kind) then
      local spans, fits = walk(bytes, kind)
      local rank = 1 + (#kind.key > 0 and 4 or 0) + (fits and 2 or 0) + (kind.to_server == to_server and 1 or 0)
      if rank > best.rank then best = {rank = rank, kind = kind, spans = spans, fits = fits} end
    end
  end
  return best
end

-- The length of the message at `start`, or nil if more bytes are needed to tell.
local function message_length(bytes, start)
  local framing = profile.framing
  if framing then
    local header = framing.offset + framing.size
    if start + header > #bytes then return nil end
    local length = integer(bytes, start + framing.offset, framing.size, framing.endian) + framing.adjust
    return length >= header and length or #bytes - start
  elseif #profile.line_end > 0 then
    local stop = bytes:find(profile.line_end:sub(-1), start + 1, true)
    return stop and stop - start
  end
  return #bytes - start
end

local function goes_to_server(pinfo)
  local ports = set_of(profile.ports)
  return ports[pinfo.dst_port] or (not ports[pinfo.src_port] and pinfo.dst_port < pinfo.src_port)
end

local function show_message(range, bytes, pinfo, root)
  local found, tree, shown = classify(bytes, goes_to_server(pinfo)), root:add(proto, range), 0
  local type_name = found.kind and found.kind.name or "unseen"
  tree:add(fields.type, type_name):set_generated()
  pinfo.cols.info:append(type_name .. " ")
  for _, span in ipairs(found.spans) do
    local field, part = fields[span.field.name], range:range(span.start, span.size)
    local item = span.field.is_number and span.field.endian == "little" and tree:add_le(field, part)
      or tree:add(field, part)
    local content = bytes:sub(span.start + 1, span.start + span.size)
    if is_text and content:find("\n.") then
      for start, line in content:gmatch("()([^\r\n]+)") do item:add(fields.line, part:range(start - 1, #line)) end
    end
    shown = span.start + span.size
  end
  if shown < #bytes then tree:add(fields.data, range:range(shown)) end
end

function proto.dissector(buffer, pinfo, root)
  local bytes, start = buffer:raw(), 0
  pinfo.cols.protocol, pinfo.cols.info = profile.name, ""
  while start < #bytes do
    local length, left = message_length(bytes, start), #bytes - start
    if (not length or length > left) and pinfo.can_desegment > 0 then
      pinfo.desegment_offset, pinfo.desegment_len = start, length and length - left or DESEGMENT_ONE_MORE_SEGMENT
      break
    end
    length = math.min(length or left, left)
    show_message(buffer:range(start, length), bytes:sub(start + 1, start + length), pinfo, root)
    start = start + length
  end
  return #bytes
end

-- On other ports, a conversation is claimed once a message has a known key and fits its layout.
local function recognise(buffer, pinfo, root)
  local bytes = buffer:raw()
  local length = message_length(bytes, 0)
  local found = length and length <= #bytes and classify(bytes:sub(1, length), goes_to_server(pinfo))
  if not (found and found.fits and #found.kind.key > 0) then return false end
  pinfo.conversation = proto
  proto.dissector(buffer, pinfo, root)
  return true
end

for _, transport in ipairs(profile.transport and {profile.transport} or {"tcp", "udp"}) do
  local ports = DissectorTable.get(transport .. ".port")
  ports:add_for_decode_as(proto)
  for _, port in ipairs(profile.ports) do ports:add(port, proto) end
  if #profile.ports == 0 then proto:register_heuristic(transport, recognise) end
end
