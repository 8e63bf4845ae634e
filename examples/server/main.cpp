// Serves one model over the Open Inference Protocol's REST routes. This file holds the command line and HTTP.

#include <ATen/Parallel.h>
#include <httplib.h>

#include <charconv>
#include <iostream>
#include <span>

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
  response.set_content(reply.body, "application/json");
}

Reply no_such_model(const Request& request) {
  return failure(404, "unknown model '" + request.matches.str(1) + "'");
}

/// Reads the body whatever its content type: curl's default is a form, which httplib would limit to 8 KB.
/// What is refused is still read and dropped, so that the connection stays in step for its next request.
std::optional<Reply> read_body(const Request& request, const httplib::ContentReader& read, size_t limit,
                               std::string& body) {
  if (request.is_multipart_form_data()) {
    read([](const httplib::MultipartFormData&) { return true; }, [](const char*, size_t) { return true; });
    return failure(400, "the body must be JSON, not a multipart form");
  }
  size_t size = 0;  // Counted here, since a body in chunks or compressed does not declare it.
  const bool whole = read([&](const char* data, size_t count) {
    size += count;
    body.append(data, size <= limit ? count : 0);
    return true;
  });
  if (size > limit || request.get_header_value<uint64_t>("Content-Length") > limit) {
    return failure(413, c10::str("the body is larger than ", limit, " bytes"));
  }
  return whole ? std::nullopt : std::optional(failure(400, "the body could not be read"));
}

void add_routes(httplib::Server& http, const stillrun::Model& model, const Settings& settings) {
  http.Post("/v2/models/([^/]+)/infer", [&](const Request& request, Response& response,
                                            const httplib::ContentReader& read) {
    std::string body;
    if (const std::optional<Reply> refusal = read_body(request, read, settings.max_body, body)) {
      return send(response, *refusal);
    }
    send(response, request.matches[1] == settings.name ? infer(model, settings.name, body) : no_such_model(request));
  });
  http.Get("/v2/models/([^/]+)/ready", [&](const Request& request, Response& response) {
    send(response, request.matches[1] == settings.name ? ready(settings.name) : no_such_model(request));
  });
  // The model is loaded before the port opens, so a server that answers is ready.
  http.Get("/v2/health/(live|ready)", [](const Request& request, Response& response) {
    send(response, {200, "{\"" + request.matches.str(1) + "\":true}"});
  });
  http.set_error_handler([](const Request&, Response& response) {
    if (response.body.empty()) {
      send(response, failure(response.status, response.status == 404 ? "unknown route" : "bad HTTP request"));
    }
  });
}

/// Requests run side by side, each on one thread.
struct Workers : httplib::ThreadPool {
  using ThreadPool::ThreadPool;

  void enqueue(std::function<void()> connection) override {
    ThreadPool::enqueue([connection = std::move(connection)] {
      at::init_num_threads();  // OpenMP and MKL keep a count for each thread.
      connection();
    });
  }
};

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
  const auto model = stillrun::Model::load(settings.file);

  httplib::Server http;
  http.new_task_queue = [&] { return new Workers(settings.threads); };
  http.set_payload_max_length(settings.max_body);
  http.set_keep_alive_max_count(100);  // A connection holds its thread, so this is how long a turn lasts.
  http.set_tcp_nodelay(true);
  add_routes(http, model, settings);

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
