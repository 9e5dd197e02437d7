/* Rank 1 of the scenario beside_c: receives three doubles with plain calls, and returns their negatives. */
#include <mpi.h>

enum { MODES = 4, ROUNDS = 2 };

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);

    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Request request;
    for (int k = 0; k < MODES * ROUNDS; k++) {
        double values[3];
        MPI_Irecv(values, 3, MPI_DOUBLE, 0, k / ROUNDS, comm, &request);
        MPI_Barrier(comm);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int j = 0; j < 3; j++) values[j] = -values[j];
        MPI_Send(values, 3, MPI_DOUBLE, 0, k / ROUNDS, comm);
    }
    MPI_Comm_free(&comm);
    return MPI_Finalize();
}
