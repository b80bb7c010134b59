// Calls the decoder of sized_networks.py rightly and wrongly: `caller WEIGHTS`.
// Each line of output is a label, a status and a message. A wrong result ends it with an error.
#include <cstdio>
#include <cstdlib>

#include "tuned/model.hpp"

#define EXPECT(condition) \
    if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()

using Floats = std::vector<float>;
using Sizes = std::vector<int64_t>;

template <class Call> static void report(const char *label, Call call) try {
    call();
    std::printf("%s|0|\n", label);
} catch (const TunedError &error) {
    std::printf("%s|%d|%s\n", label, error.status, error.what());
}

static void set(TunedModel &model, int64_t batch, int64_t length, int64_t past, uint8_t cached = 1) {
    model.set_input("ids", Sizes(batch * length, 3), {batch, length});
    model.set_input("past", Floats(batch * past * 8, 0.5f), {batch, past, 8});
    model.set_input("mask", Floats(batch * (past + length), 1), {batch, past + length});
    model.set_input("cached", std::vector<uint8_t>{cached});
}

static void describe(TunedModel &model) {
    EXPECT(tuned_input(1)->shape[1] == -1 && tuned_input(1)->shape[2] == 8 && !tuned_input(1)->bytes);
    EXPECT(tuned_output(0)->shape[0] == -1 && tuned_output(0)->shape[2] == 24 && tuned_input(3)->bytes == 1);
    EXPECT(tuned_input_symbol(0, 1) == std::string("length"));
    EXPECT(!tuned_input_symbol(1, 2) && !tuned_input_symbol(1, 3) && !tuned_input_symbol(4, 0));
    report("early shape", [&] { model.shape("y"); });
    set(model, 2, 3, 4);
    model.prepare();
    EXPECT(model.shape("present") == Sizes({2, 7, 8}) && model.get_info("y").bytes == 2 * 3 * 24 * 4);
    report("early output", [&] { model.get_output("y"); });
    model.set_input("cached", std::vector<uint8_t>{0});
    model.prepare();
    EXPECT(model.shape("present") == Sizes({2, 1, 8}));
}

// The outputs outlast the setting of the next token's inputs, whose shapes do not yet agree.
static void decode(TunedModel &model) {
    set(model, 1, 1, 0);
    for (int64_t past = 1; past < 300; past++) {
        model.run();
        model.set_input("mask", Floats(past + 1, 1), {1, past + 1});
        model.set_input("past", model.get_output("present"), model.shape("present"));
        EXPECT(model.get_output("y").size() == 24);
    }
    const Floats present = model.get_output("present");
    EXPECT(present.size() == 299 * 8 && present[0] != 0);
    for (size_t i = 8; i < present.size(); i++) EXPECT(present[i] == present[i % 8]);
}

static void call_wrongly(TunedModel &model) {
    const auto after = [&](const char *label, const char *name, Sizes shape) {
        set(model, 2, 3, 4);
        model.run();
        Floats values(1024);
        DLTensor tensor = {values.data(), {kDLCPU, 0}, int(shape.size()), {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
        report(label, [&] { model.set_input(name, tensor), model.run(); });
    };
    after("disagreement", "mask", {3, 7});
    report("output of a refused run", [&] { model.get_output("y"); });
    after("sum", "mask", {2, 8});
    after("fixed axis", "past", {2, 4, 9});
    after("negative", "past", {2, -1, 8});
    after("long axis", "past", {0, int64_t(1) << 31, 8});
    after("many elements", "past", {2147483647, 2147483647, 8});
    after("rank", "past", {2, 4});
    report("no shape", [&] { model.set_input("mask", Floats(14)); });
    report("short vector", [&] { model.set_input("mask", Floats(13), {2, 7}); });
    report("condition", [&] { set(model, 1, 10, 0), model.run(); });
    report("bad index", [&] {
        set(model, 1, 2, 0), model.set_input("ids", Sizes{0, 11}, {1, 2});
        model.run(), model.get_output("y");
    });
    report("small output", [&] {
        set(model, 1, 2, 0), model.run();
        Floats values(24);
        Sizes shape = {1, 1, 24};
        model.get_output("y", {values.data(), {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape.data(), nullptr, 0});
    });
}

int main(int, char **argv) {
    TunedModel model(argv[1]);
    describe(model);
    decode(model);
    call_wrongly(model);
    TunedModel clone = model.clone();
    set(model, 3, 9, 2), set(clone, 3, 9, 2), model.run();
    set(clone, 0, 2, 1), clone.run();
    EXPECT(clone.get_output("y").empty() && clone.shape("y") == Sizes({0, 2, 24}));
    set(clone, 3, 9, 2), clone.run();
    EXPECT(model.get_output("y") == clone.get_output("y"));
}
