-- For wrk: posts one body over and over, and fails if any answer is not the expected one.
--   wrk --script post.lua URL -- BODY_FILE ANSWER_FILE

local threads = {}

local function contents(path)
  return assert(io.open(path, "rb")):read("*a")
end

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", contents(args[1]), "application/json"
  expected, wrong = contents(args[2]), 0
end

function response(status, _, body)
  if status ~= 200 or body ~= expected then
    wrong = wrong + 1
  end
end

function done(summary)
  local errors = summary.errors.connect + summary.errors.read + summary.errors.write + summary.errors.timeout
  for _, thread in ipairs(threads) do
    errors = errors + thread:get("wrong")
  end
  print("Errors and wrong answers: " .. errors)
  if errors > 0 or summary.requests == 0 then
    os.exit(1)
  end
end
