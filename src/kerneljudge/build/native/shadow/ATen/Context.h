// Every operator's header includes this one without needing it, and it adds a second to each compile.
#ifdef KERNELJUDGE_WHOLE_CONTEXT
#include_next <ATen/Context.h>
#endif
