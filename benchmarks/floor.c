/* What the driver alone costs, called from C. */
typedef struct {
    int (*push)(void *);
    int (*pop)(void **);
    int (*get_current)(void **);
    int (*get_id)(void *, unsigned long long *);
} Driver;

/* The least that any scope can do. */
void push_and_pop(const Driver *driver, void *context, int times) {
    void *popped;
    while (times--) {
        driver->push(context);
        driver->pop(&popped);
    }
}

/* What ours does: it also refuses a destroyed context, and notices an unbalanced body. */
void checked_push_and_pop(const Driver *driver, void *context, int times) {
    void *seen;
    unsigned long long serial;
    while (times--) {
        driver->get_id(context, &serial);
        driver->get_current(&seen);
        driver->push(context);
        driver->pop(&seen);
        driver->get_current(&seen);
    }
}
