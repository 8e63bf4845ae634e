// Continues each line of token ids on stdin, all in one batch, and prints a line of new tokens for each.
//
//     echo 6403 1980 253 655 | generate smollm.stillrun 20

#include <stillrun/generator.h>

#include <iostream>
#include <iterator>
#include <sstream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: generate FILE MAX_NEW_TOKENS < prompts\n";
    return 2;
  }
  const auto generator = stillrun::Generator::load(argv[1]);
  std::vector<stillrun::Stream> streams;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<int64_t> prompt(std::istream_iterator<int64_t>(words), {});
    streams.push_back(generator.generate({.prompt = prompt, .max_new_tokens = std::stoll(argv[2])}));
  }
  for (const stillrun::Stream& stream : streams) {
    while (const std::optional<int64_t> token = stream.next()) {
      std::cout << *token << ' ' << std::flush;
    }
    std::cout << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
