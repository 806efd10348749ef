/* The least that a scope can cost: the driver's push and pop, called from C. */
typedef int (*Push)(void *);
typedef int (*Pop)(void **);

void push_and_pop(Push push, Pop pop, void *context, int times) {
    void *popped;
    while (times--) {
        push(context);
        pop(&popped);
    }
}
