/* A library that says how many threads an OpenMP parallel region really gets. */
int team(void) {
    int count = 0;
#pragma omp parallel reduction(+ : count)
    count++;
    return count;
}
