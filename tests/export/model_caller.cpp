// Calls the network of networks.py rightly and wrongly: `caller WEIGHTS [BAD WEIGHTS...]`.
// Each line of output is a label, a status and a message. A wrong result ends it with an error.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tuned/model.hpp"

#ifdef WITH_OPENCL
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#else
#include "other/kernels.h"
#endif

#define EXPECT(condition) \
    if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()

using Floats = std::vector<float>;

static void report(const char *label, tuned_status status) {
    std::printf("%s|%d|%s\n", label, status, status ? tuned_last_error() : "");
}

template <class Call> static void report_thrown(const char *label, Call call) try {
    call();
    report(label, TUNED_OK);
} catch (const TunedError &error) {
    std::printf("%s|%d|%s\n", label, error.status, error.what());
}

static Floats image(int seed) {
    Floats values(90);
    for (size_t i = 0; i < values.size(); i++) values[i] = (i * 7 + seed * 3) % 11;
    return values;
}

static Floats scores(TunedModel &model, int seed) {
    model.set_input("image", image(seed));
    model.set_input("ids", std::vector<int64_t>{seed, 4});
    model.run();
    return model.get_output("scores");
}

static void describe() {
    std::string text;
    for (const auto &listed : {TunedModel::inputs(), TunedModel::outputs()})
        for (const auto &info : listed) {
            text += info.name + (" " + std::to_string(info.dtype.code)) + ":" + std::to_string(info.dtype.bits);
            for (int axis = 0; axis < info.ndim; axis++) text += " " + std::to_string(info.shape[axis]);
            text += ";";
        }
    std::printf("description|0|%s\n", text.c_str());
    EXPECT(tuned_input_count() == 2 && tuned_output_count() == 2);
    EXPECT(!tuned_input(2) && !tuned_output(-1) && !tuned_stored(99) && !tuned_step(99));
}

static void call_wrongly(const char *weights) {
    tuned_model *none;
    report("no such device", tuned_create(weights, 99, nullptr, &none));
    report("no model", tuned_run(none));

    TunedModel model(weights);
    Floats x = image(0), y(6);
    const DLTensor data = tuned_on_host(tuned_input(0), x.data());
    DLTensor out = tuned_on_host(tuned_output(0), y.data());
    const auto with_data = [&](const char *label, void (*change)(DLTensor &)) {
        DLTensor changed = data;
        change(changed);
        report(label, tuned_set_input(model.handle(), "image", &changed));
    };
    static int64_t other[] = {1, 3, 5, 6};
    with_data("rank", [](DLTensor &t) { t.ndim = 3; });
    with_data("shape", [](DLTensor &t) { t.shape = other; });
    with_data("dtype", [](DLTensor &t) { t.dtype.bits = 64; });
    with_data("device", [](DLTensor &t) { t.device.device_type = kDLCUDA; });
    with_data("strides", [](DLTensor &t) { t.strides = other; });
    with_data("null", [](DLTensor &t) { t.data = nullptr; });
    report("unknown input", tuned_set_input(model.handle(), "%s%n", &data));
    report("no name", tuned_set_input(model.handle(), nullptr, &data));
    model.set_input("image", data);
    report("unset input", tuned_run(model.handle()));
    report("early output", tuned_get_output(model.handle(), "scores", &out));
    report("fused tensor", tuned_trace(model.handle(), "first", &out));
    report_thrown("short vector", [&] { model.set_input("image", y); });
    report_thrown("wrong vector", [&] { model.set_input("ids", Floats(2)); });

    model.set_input("ids", std::vector<int64_t>{1 << 30, -(1 << 30)});  // no read leaves the table
    report_thrown("bad index", [&] { model.run(), model.get_output("scores"); });
    report("output of a failed run", tuned_get_output(model.handle(), "scores", &out));
    report_thrown("bad index, synchronized", [&] { model.run(), model.synchronize(); });
    report_thrown("bad index, traced", [&] { model.trace("rows"); });
    report_thrown("bad index, profiled", [&] { model.profile(); });
    TunedModel fresh(weights);
    EXPECT(scores(model, -5) == scores(fresh, -5));
}

static void trace_in_any_order(const char *weights) {
    TunedModel model(weights);
    const Floats expected = scores(model, 1), sum = model.trace("sum"), second = model.trace("second");
    EXPECT(model.trace("scores") == expected && model.trace("second") == second);
    EXPECT(model.trace("sum") == sum && model.trace("sum") == sum);
    EXPECT(model.trace<uint8_t>("is/small") == model.get_output<uint8_t>("is/small"));
    model.set_input("image", image(2));
    EXPECT(model.trace("sum") != sum);
    for (double seconds : model.profile()) EXPECT(seconds > 0);
    EXPECT(scores(model, 1) == expected);
}

// Each has inputs of its own, so an arena that they shared would show.
static void run_in_two_threads(const char *weights) {
    std::unique_ptr<TunedModel> original(new TunedModel(weights));
    const Floats expected[] = {scores(*original, 0), scores(*original, 1)};
    EXPECT(expected[0] != expected[1]);
    const auto work = [&](TunedModel model, int seed) {
        for (int i = 0; i < 100; i++) EXPECT(scores(model, seed) == expected[seed]);
    };
    std::thread one(work, original->clone(), 0), two(work, original->clone(), 1);
    original.reset();
    one.join();
    two.join();
    report("two threads", TUNED_OK);
}

#ifdef WITH_OPENCL
static cl_uint references(cl_context context) {
    cl_uint count;
    EXPECT(!clGetContextInfo(context, CL_CONTEXT_REFERENCE_COUNT, sizeof count, &count, nullptr));
    return count;
}

static void work_beside_others(const char *weights) {
    cl_platform_id platform;
    cl_device_id device;
    EXPECT(!clGetPlatformIDs(1, &platform, nullptr));
    EXPECT(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr));
    cl_context context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, nullptr);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, nullptr);
    Floats x = image(1), y(6);
    DLTensor data = tuned_on_host(tuned_input(0), clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, 360, x.data(), nullptr));
    DLTensor out = tuned_on_host(tuned_output(0), clCreateBuffer(context, 0, 24, nullptr, nullptr));
    data.device.device_type = out.device.device_type = kDLOpenCL;
    const cl_uint before = references(context);
    {
        TunedModel original(weights, 0, queue), model = original.clone(queue);
        model.set_input("image", data);
        model.set_input("ids", std::vector<int64_t>{1, 4});
        model.run();
        model.get_output("scores", out);
        EXPECT(!clEnqueueReadBuffer(queue, (cl_mem)out.data, CL_TRUE, 0, 24, y.data(), 0, nullptr, nullptr));
        EXPECT(y == scores(original, 1));
        tuned_model *stranger;
        EXPECT(tuned_clone(TunedModel(weights).handle(), queue, &stranger) == TUNED_BAD_DEVICE);
    }
    // Whatever was not released holds the context. The runtime's threads may let go a little late.
    for (int i = 0; i < 1000 && references(context) > before; i++)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    EXPECT(references(context) == before);
}
#else
static void work_beside_others(const char *) {
    Floats x(30), y(30);
    int64_t shape[] = {3, 10};
    DLTensor data = {x.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0}, out = data;
    out.data = y.data();
    other_context *context;
    EXPECT(!other_open(0, nullptr, &context) && !other_softmax(context, &data, &out));
    for (float value : y) EXPECT(value > 0.0999 && value < 0.1001);
    other_close(context);
}
#endif

int main(int argc, char **argv) {
    for (int i = 2; i < argc; i++) report_thrown(argv[i], [&] { TunedModel model(argv[i]); });
    describe();
    call_wrongly(argv[1]);
    trace_in_any_order(argv[1]);
    run_in_two_threads(argv[1]);
    work_beside_others(argv[1]);
}
