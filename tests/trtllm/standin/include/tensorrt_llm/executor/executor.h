// The part of the Executor API that 0.16 and 1.2 have in common and enginesmith uses.
// Members that end in an underscore are the stand-in's own.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <list>
#include <optional>
#include <string>
#include <vector>

namespace tensorrt_llm::executor {

using IdType = std::uint64_t;
using VecTokens = std::vector<std::int32_t>;

enum class DataType { kINT32, kBF16, kFP16, kFP32 };
enum class ModelType { kDECODER_ONLY };
enum class FinishReason { kEND_ID, kSTOP_WORDS, kLENGTH };

struct Tensor {
    static Tensor of(DataType type, void* data, std::initializer_list<std::int64_t> shape) { return {type, data, shape}; }
    DataType type_;
    void* data_;
    std::vector<std::int64_t> shape_;
};

struct LoraConfig {
    explicit LoraConfig(IdType task, std::optional<Tensor> weights = {}, std::optional<Tensor> config = {})
        : task_(task), weights_(weights), config_(config) {}
    IdType task_;
    std::optional<Tensor> weights_, config_;
};

struct SamplingConfig {
    explicit SamplingConfig(int beamWidth = 1, std::optional<int> topK = {}) : greedy_(beamWidth == 1 && topK == 1) {}
    bool greedy_;
};

struct OutputConfig {
    bool returnLogProbs = false;
};

struct Request {
    Request(VecTokens prompt, int maxTokens, bool streaming, SamplingConfig const& sampling)
        : prompt_(prompt), count_(maxTokens), supported_(!streaming && sampling.greedy_) {}
    void setOutputConfig(OutputConfig const& config) { output_ = config; }
    void setEndId(int id) { endId_ = id; }
    void setStopWords(std::list<VecTokens> const& words) { stopWords_ = words; }
    void setLoraConfig(LoraConfig const& lora) { lora_ = lora; }
    VecTokens prompt_;
    int count_, endId_ = -1;
    bool supported_;
    OutputConfig output_;
    std::list<VecTokens> stopWords_;
    std::optional<LoraConfig> lora_;
};

struct Result {
    std::vector<VecTokens> outputTokenIds;
    std::vector<FinishReason> finishReasons;
    std::optional<std::vector<std::vector<float>>> logProbs;
};

struct Response {
    IdType getRequestId() const { return id_; }
    bool hasError() const { return !error_.empty(); }
    std::string const& getErrorMsg() const { return error_; }
    Result const& getResult() const { return result_.value(); }
    IdType id_;
    std::string error_;
    std::optional<Result> result_;
};

struct KvCacheConfig {
    void setEnableBlockReuse(bool reuse) { reuse_ = reuse; }
    void setMaxAttentionWindowVec(std::vector<int> windows) { windows_ = windows; }
    bool reuse_ = false;
    std::vector<int> windows_;
};

struct PeftCacheConfig {
    explicit PeftCacheConfig(int host = 0, int device = 0, int = 8, int = 64) : slots_(host < device ? host : device) {}
    int slots_;
};

struct ExecutorConfig {
    explicit ExecutorConfig(int) {}
    void setKvCacheConfig(KvCacheConfig const& config) { kvCache_ = config; }
    void setPeftCacheConfig(PeftCacheConfig const& config) { peftCache_ = config; }
    void setEnableChunkedContext(bool) {}
    void setNormalizeLogProbs(bool normalize) { normalize_ = normalize; }
    bool normalize_ = true;
    KvCacheConfig kvCache_;
    PeftCacheConfig peftCache_;
};

class Executor {
public:
    Executor(std::filesystem::path const& modelPath, ModelType modelType, ExecutorConfig const& config);
    ~Executor();
    bool canEnqueueRequests() const;
    std::vector<IdType> enqueueRequests(std::vector<Request> const& requests);
    std::vector<Response> awaitResponses();

private:
    std::string readReply();
    std::FILE *requests_, *replies_;
    std::vector<Response> ready_;
    bool normalize_;
    IdType lastId_ = 100;
};

}  // namespace tensorrt_llm::executor
