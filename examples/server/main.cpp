// Serves one model over the Open Inference Protocol's REST routes. This file holds the command line and HTTP.

#include <ATen/Parallel.h>
#include <httplib.h>

#include <charconv>
#include <iostream>
#include <mutex>
#include <span>

#include "metadata.h"
#include "protocol.h"

namespace server {
namespace {

using httplib::Request;
using httplib::Response;

constexpr std::string_view kUsage = R"(usage: server MODEL_FILE [OPTION VALUE]...
  --name      the model's name in URLs (the file's name without its suffix)
  --host      the address to listen on (127.0.0.1)
  --port      0 picks a free one (8000)
  --threads   connections served at once (the number of cores, at least 8)
  --max-body  in bytes (8388608)
)";

constexpr const char* kJsonLength = "Inference-Header-Content-Length";

struct Settings {
  std::filesystem::path file;
  std::string name = file.stem();
  std::string host = "127.0.0.1";
  uint16_t port = 8000;
  uint16_t threads = std::max(8U, std::thread::hardware_concurrency());
  size_t max_body = 8 << 20;
};

template <class T>
bool read_number(std::string_view text, T& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

bool set_option(Settings& settings, std::string_view option, std::string_view value) {
  if (option == "--name" || option == "--host") {
    (option == "--name" ? settings.name : settings.host) = value;
    return !value.empty();
  }
  return (option == "--port" && read_number(value, settings.port)) ||
         (option == "--threads" && read_number(value, settings.threads) && settings.threads > 0) ||
         (option == "--max-body" && read_number(value, settings.max_body));
}

std::optional<Settings> read_settings(std::span<char*> words) {
  if (words.size() % 2 == 0 || words[0][0] == '-') {
    return std::nullopt;
  }
  Settings settings{.file = words[0]};
  for (size_t i = 1; i < words.size(); i += 2) {
    if (!set_option(settings, words[i], words[i + 1])) {
      return std::nullopt;
    }
  }
  return settings;
}

void send(Response& response, const Reply& reply) {
  response.status = reply.status;
  if (reply.json_bytes) {
    response.set_header(kJsonLength, std::to_string(*reply.json_bytes));
  }
  response.set_content(reply.body, reply.json_bytes ? "application/octet-stream" : "application/json");
}

/// The route's first two groups are the model's name and, if given, its version.
std::optional<Reply> no_such_model(const Request& request, const Served& served) {
  if (request.matches[1] != served.name) {
    return failure(404, "unknown model '" + request.matches.str(1) + "'");
  }
  if (request.matches[2].matched && request.matches[2] != kModelVersion) {
    return failure(404, "unknown version '" + request.matches.str(2) + "': the only one is " + kModelVersion);
  }
  return std::nullopt;
}

Reply too_large(size_t limit) {
  return failure(413, c10::str("the body is larger than ", limit, " bytes"));
}

/// Reads the body whatever its content type: curl's default is a form, which httplib would limit to 8 KB.
/// What is refused is still read and dropped, so that the connection stays in step for its next request.
std::optional<Reply> read_body(const Request& request, const httplib::ContentReader& read, size_t limit,
                               std::string& body) {
  if (request.is_multipart_form_data()) {
    read([](const auto& /*part*/) { return true; }, [](const char*, size_t) { return true; });
    return failure(400, "the body must be JSON, not a multipart form");
  }
  size_t size = 0;  // Counted here, since a body in chunks or compressed does not declare it.
  const bool whole = read([&](const char* data, size_t count) {
    size += count;
    body.append(data, size <= limit ? count : 0);
    return true;
  });
  size_t declared = 0;
  if (size > limit || (read_number(request.get_header_value("Content-Length"), declared) && declared > limit)) {
    return too_large(limit);
  }
  return whole ? std::nullopt : std::optional(failure(400, "the body could not be read"));
}

Reply answer(const Request& request, const Served& served, std::string_view body) {
  // Requests run side by side, each on one thread. OpenMP and MKL keep a count for each thread.
  thread_local std::once_flag counted;
  std::call_once(counted, at::init_num_threads);

  size_t json_bytes = body.size();
  if (request.has_header(kJsonLength) &&
      !(read_number(request.get_header_value(kJsonLength), json_bytes) && json_bytes <= body.size())) {
    return failure(400, c10::str(kJsonLength, " must be a number up to ", body.size(), ", the bytes of the body"));
  }
  return infer(served, body.substr(0, json_bytes), body.substr(json_bytes));
}

void add_routes(httplib::Server& http, const Served& served, size_t max_body) {
  const std::string model = "/v2/models/([^/]+)(?:/versions/([^/]+))?";
  http.Post(model + "/infer",
            [&served, max_body](const Request& request, Response& response, const httplib::ContentReader& read) {
              std::string body;
              std::optional<Reply> refusal = read_body(request, read, max_body, body);
              refusal = refusal ? refusal : no_such_model(request, served);
              send(response, refusal ? *refusal : answer(request, served, body));
            });
  http.Get(model + "/ready", [&](const Request& request, Response& response) {
    send(response, no_such_model(request, served).value_or(ready(served)));
  });
  http.Get(model, [&](const Request& request, Response& response) {
    send(response, no_such_model(request, served).value_or(model_metadata(served)));
  });
  http.Get("/v2/?", [](const Request&, Response& response) { send(response, server_metadata()); });
  // The model is loaded before the port opens, so a server that answers is ready.
  http.Get("/v2/health/(live|ready)", [](const Request& request, Response& response) {
    send(response, {200, "{\"" + request.matches.str(1) + "\":true}"});
  });
  http.set_error_handler([max_body](const Request&, Response& response) {
    if (response.status == 413) {
      send(response, too_large(max_body));
    } else if (response.body.empty()) {
      send(response, failure(response.status, response.status == 404 ? "unknown route" : "bad HTTP request"));
    }
  });
}

/// Gives the port.
int open_port(httplib::Server& http, const Settings& settings) {
  const auto listener = std::make_shared<int>();
  // httplib's own choice is SO_REUSEPORT, under which a second server would silently take half of the requests.
  http.set_socket_options([listener](int socket) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    *listener = socket;
  });
  const int port = settings.port == 0                                ? http.bind_to_any_port(settings.host)
                   : http.bind_to_port(settings.host, settings.port) ? settings.port
                                                                     : -1;
  // httplib's backlog of five would drop connections that come in a burst.
  if (port < 0 || ::listen(*listener, SOMAXCONN) != 0) {
    throw std::runtime_error(c10::str("cannot listen on ", settings.host, ':', settings.port));
  }
  return port;
}

bool serve(const Settings& settings) {
  at::set_num_threads(1);
  const Served served(settings.name, stillrun::Model::load(settings.file));

  httplib::Server http;
  http.new_task_queue = [&] { return new httplib::ThreadPool(settings.threads); };
  http.set_payload_max_length(settings.max_body);
  http.set_keep_alive_max_count(100);  // A connection holds its thread, so this is how long a turn lasts.
  http.set_tcp_nodelay(true);
  add_routes(http, served, settings.max_body);

  const int port = open_port(http, settings);
  std::cout << "serving " << settings.name << " on " << settings.host << ':' << port << std::endl;
  return http.listen_after_bind();
}

}  // namespace
}  // namespace server

int main(int argc, char** argv) {
  const auto settings = server::read_settings({argv + 1, argv + argc});
  if (!settings) {
    std::cerr << server::kUsage;
    return 2;
  }
  try {
    return server::serve(*settings) ? 0 : 1;
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
