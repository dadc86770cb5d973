// The stand-in's libtensorrt_llm.so. It hands each request to site/tensorrt_llm/_executor.py.

#include "tensorrt_llm/executor/executor.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace tensorrt_llm::executor {
namespace {

std::string list(std::int32_t const* numbers, std::size_t count) {
    std::string text;
    for (std::size_t i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(numbers[i]);
    return "[" + text + "]";
}

void send(std::FILE* out, Request const& request) {
    std::string stopWords;
    for (auto const& word : request.stopWords_) stopWords += (stopWords.empty() ? "" : ",") + list(word.data(), word.size());
    auto const task = request.lora_ ? std::to_string(request.lora_->task_) : "null";
    std::fprintf(out, R"({"prompt": %s, "count": %d, "end_id": %d, "stop_words": [%s], "task": %s)",
        list(request.prompt_.data(), request.prompt_.size()).c_str(), request.count_, request.endId_,
        stopWords.c_str(), task.c_str());
    if (request.lora_ && request.lora_->weights_) {
        auto const &weights = *request.lora_->weights_, &config = request.lora_->config_.value();
        if (weights.shape_.size() != 2 || config.shape_ != std::vector<std::int64_t>{weights.shape_[0], 3}) {
            throw std::runtime_error("Expected LoRA tensors of shapes [rows, width] and [rows, 3]");
        }
        char const* names[] = {"int32", "bfloat16", "float16", "float32"};
        auto const rows = weights.shape_[0];
        std::fprintf(out, R"(, "dtype": "%s", "rows": %ld, "config": %s, "weights": ")", names[int(weights.type_)], rows,
            list(static_cast<std::int32_t*>(config.data_), rows * 3).c_str());
        auto const bytes = rows * weights.shape_[1] * (weights.type_ == DataType::kFP32 ? 4 : 2);
        for (std::int64_t i = 0; i < bytes; ++i) std::fprintf(out, "%02x", static_cast<unsigned char*>(weights.data_)[i]);
        std::fputc('"', out);
    }
    std::fputs("}\n", out);
    std::fflush(out);
}

}  // namespace

Executor::Executor(std::filesystem::path const& modelPath, ModelType, ExecutorConfig const& config)
    : normalize_(config.normalize_) {
    if (!std::getenv("STANDIN_PLUGINS_REGISTERED")) throw std::runtime_error("Cannot find plugin: GPTAttention");
    int down[2], up[2];
    if (pipe(down) || pipe(up)) throw std::runtime_error("pipe failed");
    if (fork() == 0) {
        close(down[1]);
        dup2(down[0], 0);
        dup2(up[1], 3);
        execl(PYTHON, PYTHON, "-m", "tensorrt_llm._executor", modelPath.c_str(), BUILD, config.kvCache_.reuse_ ? "1" : "0",
            list(config.kvCache_.windows_.data(), config.kvCache_.windows_.size()).c_str(),
            std::to_string(config.peftCache_.slots_).c_str(), nullptr);
        _exit(127);
    }
    close(down[0]);
    close(up[1]);
    requests_ = fdopen(down[1], "w");
    replies_ = fdopen(up[0], "r");
    if (auto const reply = readReply(); reply != "READY") throw std::runtime_error(reply);
}

Executor::~Executor() {
    std::fclose(requests_);
    wait(nullptr);
}

std::string Executor::readReply() {
    std::string line;
    for (int c; (c = std::fgetc(replies_)) != '\n'; line += char(c)) {
        if (c == EOF) throw std::runtime_error("The stand-in's Python half died");
    }
    return line;
}

bool Executor::canEnqueueRequests() const {
    char const* rank = std::getenv("OMPI_COMM_WORLD_RANK");
    return rank == nullptr || std::atoi(rank) == 0;
}

std::vector<IdType> Executor::enqueueRequests(std::vector<Request> const& requests) {
    if (!canEnqueueRequests()) throw std::runtime_error("Only the leader can enqueue requests");
    std::vector<IdType> ids;
    for (auto const& request : requests) {
        if (!request.supported_) throw std::runtime_error("The stand-in is only greedy, and does not stream");
        send(requests_, request);
        std::istringstream reply(readReply());
        std::string reason;
        reply >> reason;
        Response response{++lastId_, "", {}};
        if (reason == "ERROR") {
            std::getline(reply, response.error_);
            response.error_ += "\n1 \"a stack\"\tframe\\";
        } else {
            VecTokens tokens;
            for (int token; reply >> token;) tokens.push_back(token);
            auto const why = reason == "LENGTH" ? FinishReason::kLENGTH
                : reason == "END_ID"            ? FinishReason::kEND_ID
                                                : FinishReason::kSTOP_WORDS;
            response.result_ = Result{{tokens}, {why}, {}};
            std::istringstream values(readReply());
            std::vector<float> logProbs;
            for (float value; values >> value;) logProbs.push_back(normalize_ ? 0 : value);
            if (request.output_.returnLogProbs) response.result_->logProbs.emplace(1, logProbs);
        }
        ready_.push_back(response);
        ids.push_back(lastId_);
    }
    return ids;
}

// One at a time and the newest first, since real responses come in any order.
std::vector<Response> Executor::awaitResponses() {
    if (ready_.empty()) throw std::runtime_error("This call would wait for ever");
    std::vector<Response> next{ready_.back()};
    ready_.pop_back();
    return next;
}

}  // namespace tensorrt_llm::executor
