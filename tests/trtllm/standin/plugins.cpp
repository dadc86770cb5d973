#include "tensorrt_llm/plugins/api/tllmPlugin.h"

#include <cstdlib>

bool initTrtLlmPlugins(void*, char const*) { return setenv("STANDIN_PLUGINS_REGISTERED", "1", 1) == 0; }
