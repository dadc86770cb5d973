// Runs an engine through TensorRT-LLM's Executor API.
// Usage, on every rank: executor ENGINE_DIR JOB.txt RESULTS.jsonl

#include "tensorrt_llm/executor/executor.h"
#include "tensorrt_llm/plugins/api/tllmPlugin.h"

#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace tle = tensorrt_llm::executor;
using Clock = std::chrono::steady_clock;

namespace {

constexpr std::int64_t kConfigColumns = 3;  // module id, layer, rank

struct Adapter {
    tle::DataType dataType;
    std::int64_t rows, width;
    std::vector<char> weights;
    std::vector<std::int32_t> config;
    bool sent = false;
};

struct Query {
    int index, adapter, maxNewTokens, endId;
    tle::VecTokens stopIds, prompt;
};

struct Job {
    std::vector<std::int32_t> attentionWindows;
    int reuseKvCache, logProbs, loraSlots, maxLoraRank;
    std::vector<Adapter> adapters;
    std::vector<std::vector<Query>> batches;
};

template <typename T>
T take(std::istream& in) {
    T value;
    if (!(in >> value)) throw std::runtime_error("The job file ends early.");
    return value;
}

std::vector<std::int32_t> takeNumbers(std::istream& in, std::size_t count) {
    std::vector<std::int32_t> numbers(count);
    for (auto& number : numbers) number = take<std::int32_t>(in);
    return numbers;
}

Adapter readAdapter(std::istream& in) {
    static std::map<std::string, tle::DataType> const dataTypes{{"float16", tle::DataType::kFP16},
        {"bfloat16", tle::DataType::kBF16}, {"float32", tle::DataType::kFP32}};
    std::ifstream file(take<std::string>(in), std::ios::binary);
    if (!file) throw std::runtime_error("An adapter's weights are missing.");
    Adapter adapter;
    adapter.weights.assign(std::istreambuf_iterator<char>(file), {});
    adapter.dataType = dataTypes.at(take<std::string>(in));
    adapter.rows = take<std::int64_t>(in);
    adapter.width = take<std::int64_t>(in);
    adapter.config = takeNumbers(in, adapter.rows * kConfigColumns);
    return adapter;
}

Job readJob(char const* path) {
    std::ifstream in(path);
    Job job{takeNumbers(in, take<std::size_t>(in)), take<int>(in), take<int>(in), take<int>(in), take<int>(in), {}, {}};
    for (int left = take<int>(in); left > 0; --left) job.adapters.push_back(readAdapter(in));
    job.batches.resize(take<std::size_t>(in));
    for (auto& batch : job.batches) {
        batch.resize(take<std::size_t>(in));
        for (auto& query : batch) {
            query = {take<int>(in), take<int>(in), take<int>(in), take<int>(in),
                takeNumbers(in, take<std::size_t>(in)), takeNumbers(in, take<std::size_t>(in))};
        }
    }
    return job;
}

std::string jsonString(std::string const& text) {
    std::string json = "\"";
    for (char c : text) {
        if (c == '"' || c == '\\') json += '\\';
        json += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
    return json + '"';
}

double secondsSince(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

void reportLibraries(std::ostream& results) {
    std::ifstream maps("/proc/self/maps");
    std::set<std::string> paths;
    for (std::string line; std::getline(maps, line);) {
        auto const name = line.substr(line.rfind('/') + 1);
        for (auto const* prefix : {"libtensorrt_llm.so", "libnvinfer_plugin_tensorrt_llm.so", "libnvinfer.so"}) {
            if (name.rfind(prefix, 0) == 0) paths.insert(line.substr(line.find('/')));
        }
    }
    for (auto const& path : paths) results << "{\"library\": " << jsonString(path) << "}" << std::endl;
}

// Only setters: the order of the constructors' parameters changes between versions.
tle::ExecutorConfig configure(Job const& job) {
    tle::KvCacheConfig kvCache;
    kvCache.setEnableBlockReuse(job.reuseKvCache != 0);
    if (!job.attentionWindows.empty()) kvCache.setMaxAttentionWindowVec(job.attentionWindows);
    tle::ExecutorConfig config(1);
    config.setKvCacheConfig(kvCache);
    config.setEnableChunkedContext(false);
    config.setNormalizeLogProbs(false);  // over the top k, a greedy choice would always get zero
    if (job.loraSlots > 0) {
        config.setPeftCacheConfig(tle::PeftCacheConfig(job.loraSlots, job.loraSlots, 8, job.maxLoraRank));
    }
    return config;
}

tle::Request makeRequest(Query const& query, Job& job) {
    tle::Request request(query.prompt, query.maxNewTokens, false, tle::SamplingConfig(1, 1));
    tle::OutputConfig output;
    output.returnLogProbs = job.logProbs != 0;
    request.setOutputConfig(output);
    if (query.endId >= 0) request.setEndId(query.endId);
    std::list<tle::VecTokens> stopWords;
    for (auto id : query.stopIds) stopWords.push_back({id});
    if (!stopWords.empty()) request.setStopWords(stopWords);
    if (query.adapter < 0) return request;

    auto& adapter = job.adapters.at(query.adapter);
    if (adapter.sent) {
        request.setLoraConfig(tle::LoraConfig(query.adapter));
    } else {
        request.setLoraConfig(tle::LoraConfig(query.adapter,
            tle::Tensor::of(adapter.dataType, adapter.weights.data(), {adapter.rows, adapter.width}),
            tle::Tensor::of(tle::DataType::kINT32, adapter.config.data(), {adapter.rows, kConfigColumns})));
        adapter.sent = true;
    }
    return request;
}

void writeLogProbs(std::vector<float> const& values, std::ostream& results) {
    results << ", \"log_probs\": [";
    for (std::size_t i = 0; i < values.size(); ++i) {
        results << (i ? "," : "");
        std::isfinite(values[i]) ? results << values[i] : results << "null";
    }
    results << "]";
}

void runBatch(tle::Executor& executor, std::vector<Query> const& batch, Job& job, std::ostream& results) {
    std::vector<tle::Request> requests;
    for (auto const& query : batch) requests.push_back(makeRequest(query, job));
    auto const submitted = Clock::now();
    auto const ids = executor.enqueueRequests(requests);
    std::map<tle::IdType, Query const*> waiting;
    for (std::size_t i = 0; i < ids.size(); ++i) waiting[ids[i]] = &batch[i];

    // Without streaming, each request gets exactly one response.
    while (!waiting.empty()) {
        for (auto const& response : executor.awaitResponses()) {
            auto const& query = *waiting.at(response.getRequestId());
            waiting.erase(response.getRequestId());
            results << "{\"index\": " << query.index << ", \"seconds\": " << secondsSince(submitted);
            if (response.hasError()) {
                // A refused request may not have left its weights in the cache.
                if (query.adapter >= 0) job.adapters.at(query.adapter).sent = false;
                results << ", \"error\": " << jsonString(response.getErrorMsg()) << "}" << std::endl;
                continue;
            }
            auto const& result = response.getResult();
            auto const& tokens = result.outputTokenIds.at(0);
            bool const hitLength = result.finishReasons.at(0) == tle::FinishReason::kLENGTH;
            if (result.logProbs && !result.logProbs->empty()) writeLogProbs(result.logProbs->at(0), results);
            results << ", \"hit_length\": " << (hitLength ? "true" : "false") << ", \"tokens\": [";
            for (std::size_t i = 0; i < tokens.size(); ++i) results << (i ? "," : "") << tokens[i];
            results << "]}" << std::endl;
        }
    }
}

void run(char const* engineDir, char const* jobPath, char const* resultsPath) {
    auto job = readJob(jobPath);
    char const* rank = std::getenv("OMPI_COMM_WORLD_RANK");
    std::ofstream results(rank == nullptr || rank == std::string("0") ? resultsPath : "/dev/null");
    reportLibraries(results);  // before loading, which is where a wrong library asserts

    initTrtLlmPlugins();
    tle::Executor executor(engineDir, tle::ModelType::kDECODER_ONLY, configure(job));
    if (!executor.canEnqueueRequests()) return;  // the destructor serves until rank 0 is done
    auto const began = Clock::now();
    for (auto const& batch : job.batches) runBatch(executor, batch, job, results);
    results << "{\"total_seconds\": " << secondsSince(began) << "}" << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 4) {
        std::cerr << "Usage: executor ENGINE_DIR JOB.txt RESULTS.jsonl" << std::endl;
        return 2;
    }
    try {
        run(argv[1], argv[2], argv[3]);
    } catch (std::exception const& error) {
        std::cerr << error.what() << std::endl;
        std::_Exit(1);  // a normal exit would wait in MPI_Finalize for the other ranks
    }
}
