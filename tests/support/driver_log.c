// A kernel module that logs as NVIDIA's driver does: with KERN_CONT, which no process can ask for.
// Whatever is written to /sys/module/driver_log/parameters/text is logged.
#include <linux/module.h>

static int log_text(const char *text, const struct kernel_param *parameter)
{
    printk(KERN_CONT "%s", text);
    return 0;
}

static const struct kernel_param_ops operations = {.set = log_text};
module_param_cb(text, &operations, NULL, 0200);
MODULE_LICENSE("Dual BSD/GPL");
