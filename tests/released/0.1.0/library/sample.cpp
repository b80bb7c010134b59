// Runs the network, and times it and each of its steps.
//
//   sample                  on inputs of zeros
//   sample FOLDER           reads FOLDER/INPUT.bin and writes FOLDER/OUTPUT.out.bin, as raw arrays
//   sample FOLDER --trace   also writes FOLDER/TENSOR.trace.bin for each stored tensor
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>

#include "tuned/model.hpp"

static const std::vector<const char *> input_files = {
    "x.bin",
};
static const std::vector<const char *> output_files = {
    "y.out.bin",
};
static const std::vector<const char *> stored_files = {
    "y.trace.bin",
};

struct Array {
    tuned_tensor_info info;
    std::vector<char> bytes;

    explicit Array(const tuned_tensor_info &described) : info(described), bytes(info.bytes) {}

    DLTensor tensor() { return tuned_on_host(&info, bytes.data()); }

    void read(const std::string &path) {
        std::ifstream file(path, std::ios::binary);
        if (!file.read(bytes.data(), bytes.size()) || file.peek() != EOF)
            throw std::runtime_error(path + " must be a file of " + std::to_string(bytes.size()) + " bytes");
    }

    void write(const std::string &path) const {
        std::ofstream file(path, std::ios::binary);
        if (!file.write(bytes.data(), bytes.size()).flush()) throw std::runtime_error("cannot write " + path);
    }
};

static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The median of each time that `measure` gives, over a quarter of a second.
template <class Measure> static std::vector<double> medians(Measure measure) {
    std::vector<std::vector<double>> samples;
    for (const double stop = now() + 0.25; samples.empty() || now() < stop;) samples.push_back(measure());
    std::vector<double> result;
    for (size_t i = 0; i < samples[0].size(); i++) {
        std::vector<double> times;
        for (const auto &sample : samples) times.push_back(sample[i]);
        std::sort(times.begin(), times.end());
        result.push_back(times[times.size() / 2]);
    }
    return result;
}

// A name from the model must not drive the terminal.
static std::string printable(std::string text) {
    std::replace_if(text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c == 127; }, '?');
    return text;
}

static void sample(const std::string &folder, bool is_traced) {
    TunedModel model;
    std::vector<Array> inputs, outputs;
    for (const auto &info : model.inputs()) inputs.emplace_back(info);
    for (const auto &info : model.outputs()) outputs.emplace_back(info);
    for (size_t i = 0; i < inputs.size() && !folder.empty(); i++) inputs[i].read(folder + "/" + input_files[i]);

    const auto call = [&] {
        const double start = now();
        for (Array &input : inputs) model.set_input(input.info.name, input.tensor());
        model.run();
        for (Array &output : outputs) model.get_output(output.info.name, output.tensor());
        return std::vector<double>{now() - start};
    };
    call();
    for (size_t i = 0; i < outputs.size() && !folder.empty(); i++) outputs[i].write(folder + "/" + output_files[i]);

    for (int i = 0; is_traced && i < tuned_stored_count(); i++) {
        Array stored(*tuned_stored(i));
        model.trace(stored.info.name, stored.tensor());
        stored.write(folder + "/" + stored_files[i]);
    }

    const std::vector<double> seconds = medians([&] { return model.profile(); });
    for (int i = 0; i < tuned_step_count(); i++) {
        const tuned_step_info &step = *tuned_step(i);
        std::printf("%10.3f ms  %-24s %-10s %s\n", 1e3 * seconds[i], step.template_name, step.origin,
                    printable(step.nodes).c_str());
    }
    std::printf("%10.3f ms  a whole call, from inputs to outputs\n", 1e3 * medians(call)[0]);
}

int main(int argc, char **argv) try {
    std::vector<std::string> words(argv + 1, argv + argc);
    words.erase(std::remove(words.begin(), words.end(), "--trace"), words.end());
    const bool is_traced = static_cast<int>(words.size()) < argc - 1;
    if (words.size() > 1 || (words.empty() ? is_traced : words[0].empty() || words[0][0] == '-'))
        throw std::runtime_error("usage: sample [FOLDER [--trace]]");
    sample(words.empty() ? "" : words[0], is_traced);
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", printable(error.what()).c_str());
    return 1;
}
